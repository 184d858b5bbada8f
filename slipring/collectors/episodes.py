"""Returns and lengths of episodes."""

import numpy as np

from slipring.data.arrays import HOST, Array, Arrays, to_numpy
from slipring.envs.protocol import Step

# The most steps, over all environments, that wait on a device to be read.
MOST_UNREAD = 2**22


class Episodes:
    """On a device, rewards and endings gather there and cross together when they are taken."""

    def __init__(self, num_envs: int, arrays: Arrays = HOST) -> None:
        self._arrays = arrays
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._unread: list[Array] = []
        self._ended: tuple[list[float], list[int]] = ([], [])

    def add(self, step: Step) -> None:
        ended = step.terminated | step.truncated
        if not self._arrays.deferred:
            self._count(step.reward, ended, step.resetting)
            return
        resetting = ended & False if step.resetting is None else step.resetting
        self._unread.append(self._arrays.xp.stack([step.reward, ended, resetting]))
        if len(self._unread) * len(ended) >= MOST_UNREAD:
            self._read()

    def take(self, *, wait: bool) -> tuple[list[float], list[int]]:
        """The returns and lengths of the episodes that have ended since the last call.

        Without `wait`, only of those that the host knows of.
        """
        if wait:
            self._read()
        ended, self._ended = self._ended, ([], [])
        return ended

    def _read(self) -> None:
        if self._unread:
            for reward, ended, resetting in to_numpy(self._arrays.xp.stack(self._unread)):
                self._count(reward, ended, resetting > 0)
            self._unread.clear()

    def _count(self, reward: np.ndarray, ended: np.ndarray, resetting: np.ndarray | None) -> None:
        self._returns += reward
        self._lengths += 1
        if resetting is not None:
            self._returns[resetting] = self._lengths[resetting] = 0
        (which,) = ended.nonzero()
        if len(which):
            self._ended[0].extend(self._returns[which].tolist())
            self._ended[1].extend(self._lengths[which].tolist())
            self._returns[which] = self._lengths[which] = 0
