"""The fields of a transition: how an algorithm declares one, and the standard ones."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from slipring.data.layout import CANDIDATES, UNAVAILABLE

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torch import Tensor

REWARD = "reward"
SERIAL_BITS = 43


class Source(enum.StrEnum):
    """Where a collector gets a field's value. A row spans up to `n_step` steps."""

    # The observation before the row's first step, and after its last.
    STATE = enum.auto()
    NEXT_STATE = enum.auto()
    # The action info named `key` that came with either of those.
    STATE_INFO = enum.auto()
    NEXT_STATE_INFO = enum.auto()
    # The action of the row's first step, and the one taken after its last.
    ACTION = enum.auto()
    NEXT_ACTION = enum.auto()
    # The extra of the field's name that `act` returned with the action; zeros during warm-up.
    SERVED = enum.auto()
    # The carry that `act` was given for the row's first step.
    CARRY = enum.auto()
    # An int64 that is one more for the next step of the same episode, and for no other step.
    # Shifted right by `SERIAL_BITS`, it is the number of the environment.
    SERIAL = enum.auto()
    # The number of updates behind the weights that acted.
    VERSION = enum.auto()
    # Zero from collectors. An on-policy learner fills it in before it trains on a rollout.
    LEARNER = enum.auto()
    TERMINATED = enum.auto()
    TRUNCATED = enum.auto()
    # How many steps the row spans.
    SPAN = enum.auto()
    # The discounted sum of `key`, over the row's steps or to the end of its episode.
    WINDOW_SUM = enum.auto()
    EPISODE_SUM = enum.auto()
    # That of `key` over the steps up to the row's first, the latest counting most, since the last
    # termination. A time limit does not start it again, as it does not end a value.
    RUNNING_SUM = enum.auto()
    # `value`; or flags that are each true with that probability.
    CONSTANT = enum.auto()
    BERNOULLI = enum.auto()
    # Whether hindsight gave the row its goal.
    RELABELLED = enum.auto()


OBSERVED = (Source.STATE, Source.NEXT_STATE)
ACTIONS = (Source.ACTION, Source.NEXT_ACTION)


@dataclasses.dataclass(frozen=True)
class RowField:
    """One column of a replay row, as an algorithm declares it in `Algorithm.fields`."""

    name: str
    source: Source
    # Of one row. Observations, action info and actions take theirs from the spaces.
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    # What is summed: the reward, or the number under this key of `info`.
    key: str = REWARD
    value: float = 1.0


def _field(source: Source, dtype: str, *dims: str, default: Any = None, key: str = REWARD) -> Any:
    """`dims` name the axes of one row; equal names must have equal sizes."""
    metadata = {"source": source, "dtype": dtype, "dims": dims, "key": key}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fields:
    """What one row holds. `d` is the action size, `A` candidate actions, `K` ensemble heads."""

    # Raw observations. At an episode's end, `next_state` is the true last observation.
    state: Tensor | TensorDictBase = _field(Source.STATE, "uint8", default=dataclasses.MISSING)
    next_state: Tensor | TensorDictBase | None = _field(Source.NEXT_STATE, "uint8")
    # In [-1, 1] for a Box; a zero-based index for Discrete.
    action: Tensor = _field(Source.ACTION, "float32", "d", default=dataclasses.MISSING)
    # The discounted sum over the row's window.
    reward: Tensor = _field(Source.WINDOW_SUM, "float32", default=dataclasses.MISSING)
    # Terminated, so no bootstrap. True when omitted, as bandit data needs.
    done: Tensor = _field(Source.TERMINATED, "bool")
    # Cut by a limit and not terminated, so it bootstraps. False when omitted.
    truncated: Tensor = _field(Source.TRUNCATED, "bool")
    # Steps that the row spans; the bootstrap discount is `gamma ** time_diff`.
    time_diff: Tensor | None = _field(Source.SPAN, "int32")
    # The action really taken next; zero where the row is done or truncated.
    next_action: Tensor | None = _field(Source.NEXT_ACTION, "float32", "d")
    # Padded candidate actions, and which of them are unavailable (True).
    curr_available_actions: Tensor | None = _field(
        Source.STATE_INFO, "float32", "A", "candidate size", key=CANDIDATES
    )
    next_available_actions: Tensor | None = _field(
        Source.NEXT_STATE_INFO, "float32", "next A", "candidate size", key=CANDIDATES
    )
    curr_unavailable_actions_mask: Tensor | None = _field(
        Source.STATE_INFO, "bool", "A", key=UNAVAILABLE
    )
    next_unavailable_actions_mask: Tensor | None = _field(
        Source.NEXT_STATE_INFO, "bool", "next A", key=UNAVAILABLE
    )
    # The sample's weight in a loss.
    weight: Tensor | None = _field(Source.CONSTANT, "float32")
    # The discounted return to the episode's end.
    cum_reward: Tensor | None = _field(Source.EPISODE_SUM, "float32")
    # The constraint cost, summed over the window as the reward is.
    cost: Tensor | None = _field(Source.WINDOW_SUM, "float32", key="cost")
    # Which ensemble heads learn from the row.
    bootstrap_mask: Tensor | None = _field(Source.BERNOULLI, "bool", "K")
    # The fields of an algorithm's own, by name.
    extras: dict[str, Tensor] = dataclasses.field(default_factory=dict)


FIELDS = {field.name: field.metadata for field in dataclasses.fields(Fields) if field.metadata}


def standard_fields(names: Iterable[str]) -> tuple[RowField, ...]:
    """The declarations of those attributes of `Fields`."""
    return tuple(
        RowField(name, FIELDS[name]["source"], dtype=FIELDS[name]["dtype"], key=FIELDS[name]["key"])
        for name in names
    )
