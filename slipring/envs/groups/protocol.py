"""What a collector needs from a group of environments, whatever their own conventions."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from slipring.data.arrays import Array
from slipring.data.fields import REWARD
from slipring.envs.groups.info_means import InfoMeans

# The keys of `info` that say, at an episode's end, whether it succeeded.
SUCCESS_KEYS = ("is_success", "success")


def frame_rate_of(env: Any) -> float:
    return (getattr(env, "metadata", None) or {}).get("render_fps") or 30


class ProtocolError(ValueError):
    """An environment gave what its spaces or Gymnasium's API rule out. No restart would help."""


class MissingInfoError(ProtocolError):
    """A step's `info` lacks a number that a row field sums."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the algorithm learns from info[{key!r}], which this step lacks")


class OldApiError(ProtocolError):
    """An environment has the API of Gym before 0.26."""

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"this environment has the old Gym API: {sign}. Wrap it in "
            "shimmy.GymV21CompatibilityV0(env=...), or port it to Gymnasium"
        )


def unpack_reset(result: Any) -> tuple[Any, Any]:
    """The observation and `info` of a reset. Raises `OldApiError` for any other result."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise OldApiError("its reset() does not return (observation, info)")
    return result[0], result[1] or {}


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
    missing_final_obs: Array | None = None
    # The numbers of `info` that the group was built to read, by key.
    signals: Mapping[str, Array] = MappingProxyType({})
    # The game's own reward and end, where wrappers clip the one or split the game into lives.
    points: Array | None = None
    game_over: Array | None = None
    # Whether an episode that ends here succeeded. None if no environment said.
    success: Array | None = None
    # Episodes cut off by a bad step, which have no score. None if there are none.
    dropped: Array | None = None
    # What single environments raised, by index: in their step, or if that ended, in their reset.
    errors: Mapping[int, Exception] | None = None
    # The numbers in the `info` of steps that end an episode, as `InfoMeans.at_end` gives them.
    final_info: Mapping[str, Any] = MappingProxyType({})
    # Gives one environment's `info` of this step, by its index.
    info_of: Callable[[int], Mapping[str, Any]] = lambda _: {}

    def signal(self, key: str) -> Array:
        """The reward, or the number under that key of `info`."""
        return self.reward if key == REWARD else self.signals[key]

    @property
    def beginning(self) -> Array:
        """Where the policy's next observation owes nothing to its earlier ones."""
        ended = self.terminated | self.truncated
        return ended if self.resetting is None else ended | self.resetting

    @property
    def score(self) -> Array:
        return self.reward if self.points is None else self.points

    @property
    def over(self) -> Array:
        """Where an episode ends that counts as a whole one."""
        return self.terminated | self.truncated if self.game_over is None else self.game_over


class EnvGroup(Protocol):
    """N environments that step together, with packed observations."""

    scalars: InfoMeans
    # Steps in a second of video.
    frame_rate: float
    # Whether `restart` leaves the other environments in their episodes.
    restarts_singly: bool

    @property
    def envs(self) -> Sequence[Any]:
        """Its single environments, or its one vector."""

    def reset(self, seed: int) -> Array:
        """Start every episode, environment i from `seed + i`. Returns packed observations."""

    def step(self, actions: Array) -> Step:
        """`actions` is `[N, ...]`, within the action space, and the environment's to keep."""

    def restart(self, which: np.ndarray, seed: int, *, rebuild: bool) -> tuple[Array, np.ndarray]:
        """Start new episodes in `which` or more, with `rebuild` in new environments.

        Returns packed observations, and the mask of the rows that were started and so are valid.
        """

    def render(self) -> Any:
        """A picture of the first environment."""

    def close(self) -> None: ...
