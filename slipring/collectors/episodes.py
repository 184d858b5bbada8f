"""Returns and lengths of episodes."""

import numpy as np

from slipring.envs.protocol import Step


class Episodes:
    def __init__(self, num_envs: int) -> None:
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)

    def add(self, step: Step) -> tuple[list[float], list[int]]:
        """The returns and lengths of the episodes that this step ends."""
        self._returns += step.reward
        self._lengths += 1
        if step.resetting is not None:
            self._returns[step.resetting] = self._lengths[step.resetting] = 0
        (ended,) = (step.terminated | step.truncated).nonzero()
        if not len(ended):
            return [], []
        result = self._returns[ended].tolist(), self._lengths[ended].tolist()
        self._returns[ended] = self._lengths[ended] = 0
        return result
