"""Exploration noise that is held for several steps, so that it adds up to a movement."""

from collections.abc import Callable

import numpy as np

from slipring.data.arrays import Array, Arrays


class HeldNoise:
    """When each of N environments draws new noise: after k steps, with P(k) ~ 1 / k ** 2."""

    def __init__(
        self, envs: int, longest: int, arrays: Arrays, uniform: Callable[[tuple[int, ...]], Array]
    ) -> None:
        chances = np.arange(1, longest + 1) ** -2.0
        self._thresholds = arrays.adopt(chances.cumsum()[:-1] / chances.sum(), "float32")
        self._arrays, self._uniform = arrays, uniform
        # The steps for which each environment's noise still holds.
        self._left = arrays.zeros(envs, "int64")

    def renew(self, noise: Array, fresh: Array) -> None:
        """Begin a step: put rows of `fresh` into `[N, size]` `noise`, where that is due."""
        due = self._left == 0
        further = (self._uniform((len(due), 1)) > self._thresholds).sum(1)
        self._arrays.put_where(noise, due[:, None], fresh)
        self._left = self._arrays.xp.where(due, further, self._left - 1)
