"""The fields of a transition: the one list that rows, batches and checkpoints derive from."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from slipring.data.layout import CANDIDATES, UNAVAILABLE

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torch import Tensor

OBSERVATION = "observation"


def _field(
    dtype: str, *dims: str, default: Any = None, within: tuple[str, str] | None = None
) -> Any:
    """Declare a field. `dims` name the axes of one row; equal names must have equal sizes.

    One that is `within` an observation field is that offer of the packed observation.
    """
    metadata = {"dtype": dtype, "dims": dims, "within": within}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fields:
    """What one row holds. `d` is the action size, `A` candidate actions, `K` ensemble heads."""

    # Raw observations. At an episode's end, `next_state` is the true last observation.
    state: Tensor | TensorDictBase = _field(OBSERVATION, default=dataclasses.MISSING)
    next_state: Tensor | TensorDictBase | None = _field(OBSERVATION)
    # In [-1, 1] for a Box; a zero-based index for Discrete.
    action: Tensor = _field("float32", "d", default=dataclasses.MISSING)
    # The discounted sum over the row's window.
    reward: Tensor = _field("float32", default=dataclasses.MISSING)
    # Terminated, so no bootstrap. True when omitted, as bandit data needs.
    done: Tensor = _field("bool")
    # Cut by a limit and not terminated, so it bootstraps. False when omitted.
    truncated: Tensor = _field("bool")
    # Steps that the row spans; the bootstrap discount is `gamma ** time_diff`.
    time_diff: Tensor | None = _field("int32")
    # The action really taken next; zero where the row is done or truncated.
    next_action: Tensor | None = _field("float32", "d")
    # Padded candidate actions, and which of them are unavailable (True).
    curr_available_actions: Tensor | None = _field(
        "float32", "A", "candidate size", within=("state", CANDIDATES)
    )
    next_available_actions: Tensor | None = _field(
        "float32", "next A", "candidate size", within=("next_state", CANDIDATES)
    )
    curr_unavailable_actions_mask: Tensor | None = _field(
        "bool", "A", within=("state", UNAVAILABLE)
    )
    next_unavailable_actions_mask: Tensor | None = _field(
        "bool", "next A", within=("next_state", UNAVAILABLE)
    )
    # The sample's weight in a loss.
    weight: Tensor | None = _field("float32")
    # The discounted return to the episode's end.
    cum_reward: Tensor | None = _field("float32")
    # The constraint cost, summed over the window as the reward is.
    cost: Tensor | None = _field("float32")
    # Which ensemble heads learn from the row.
    bootstrap_mask: Tensor | None = _field("bool", "K")


FIELDS = {field.name: field.metadata for field in dataclasses.fields(Fields)}
