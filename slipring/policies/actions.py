"""The one mapping from a policy's [-1, 1] to an environment's action bounds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ActionBounds:
    """A bounded Box, with `low` and `high` flattened."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        low, high = np.array(self.low), np.array(self.high)
        return low, high, high / 2 + low / 2, high / 2 - low / 2

    def scale(self, unit: np.ndarray) -> np.ndarray:
        """`[N, size]` in [-1, 1] as a new `[N, *shape]` array that the space contains."""
        low, high, centre, reach = self._arrays
        actions = unit * reach + centre
        # Rounding can step just outside the bounds.
        np.minimum(np.maximum(actions, low, out=actions), high, out=actions)
        return actions.astype(self.dtype).reshape(len(unit), *self.shape)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        low, high, shape = (tuple(stored[key]) for key in ("low", "high", "shape"))
        return cls(low=low, high=high, shape=shape, dtype=stored["dtype"])
