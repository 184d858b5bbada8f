"""What a collector needs from a group of environments, whatever their own conventions."""

from typing import NamedTuple, Protocol

import numpy as np


class Step(NamedTuple):
    """One step of N environments. Observations are packed, `[N, bytes]`; the rest is `[N]`.

    The arrays belong to the environment, and last until its next step.
    """

    # What each action led to. Where an episode ended, its true last observation.
    outcome: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    # What to act on next: the same array as `outcome` unless an episode was reset.
    observation: np.ndarray
    # Environments that spent this step on a reset, which is not a transition. None if none did.
    resetting: np.ndarray | None = None
    # Those cut off with no last observation, so there is nothing to bootstrap from.
    blind: np.ndarray | None = None


class EnvGroup(Protocol):
    def reset(self, seed: int) -> np.ndarray:
        """Start every episode, environment i from `seed + i`. Returns packed observations."""

    def step(self, actions: np.ndarray) -> Step:
        """`actions` is `[N, ...]`, within the action space, and the environment's to keep."""

    def close(self) -> None: ...
