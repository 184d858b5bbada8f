"""What a collector needs from a group of environments, whatever their own conventions."""

from typing import Any, NamedTuple, Protocol

from slipring.data.arrays import Array
from slipring.envs.scalars import Scalars

COST = "cost"


def frame_rate_of(env: Any) -> float:
    return (getattr(env, "metadata", None) or {}).get("render_fps") or 30


class MissingCostError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"the algorithm learns from info[{COST!r}], which this step lacks")


class Step(NamedTuple):
    """One step of N environments. Observations are packed, `[N, bytes]`; the rest is `[N]`.

    The arrays belong to the environment, and last until its next step.
    """

    # What each action led to. Where an episode ended, its true last observation.
    outcome: Array
    reward: Array
    terminated: Array
    truncated: Array
    # What to act on next: the same array as `outcome` unless an episode was reset.
    observation: Array
    # Environments that spent this step on a reset, which is not a transition. None if none did.
    resetting: Array | None = None
    # Those cut off with no last observation, so there is nothing to bootstrap from.
    blind: Array | None = None
    # None unless the group was built to read it.
    cost: Array | None = None


class EnvGroup(Protocol):
    scalars: Scalars
    # Steps in a second of video.
    frame_rate: float

    def reset(self, seed: int) -> Array:
        """Start every episode, environment i from `seed + i`. Returns packed observations."""

    def step(self, actions: Array) -> Step:
        """`actions` is `[N, ...]`, within the action space, and the environment's to keep."""

    def render(self) -> Any:
        """A picture of the first environment."""

    def close(self) -> None: ...
