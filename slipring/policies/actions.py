"""The one mapping from a policy's outputs to an environment's actions, for arrays and tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slipring.data.arrays import HOST, Array, Arrays

Uniform = Callable[[tuple[int, ...]], Array]


@dataclass(frozen=True, kw_only=True)
class ActionBounds:
    """A bounded Box, with `low` and `high` flattened. A policy gives values in [-1, 1]."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return len(self.low)

    def mapping(self, arrays: Arrays = HOST) -> Callable[[Array], Array]:
        """From `[N, size]` to a new `[N, *shape]` array that the space contains."""
        ends = np.array([self.low, self.high])
        exact = "float64" if self.dtype == "float64" else "float32"
        low, high, centre, reach = (
            arrays.adopt(values, exact)
            for values in (*ends, ends[1] / 2 + ends[0] / 2, ends[1] / 2 - ends[0] / 2)
        )

        def scale(unit: Array) -> Array:
            # Rounding can step just outside the bounds.
            actions = arrays.xp.minimum(arrays.xp.maximum(unit * reach + centre, low), high)
            return arrays.adopt(actions.reshape(-1, *self.shape), self.dtype)

        return scale

    def random(self, uniform: Uniform, count: int, unavailable: Array | None) -> Array:
        return uniform((count, self.size)) * 2 - 1


@dataclass(frozen=True, kw_only=True)
class ActionChoices:
    """A Discrete space. A policy gives a zero-based index, in one column."""

    count: int
    start: int = 0

    @property
    def size(self) -> int:
        return 1

    def mapping(self, arrays: Arrays = HOST) -> Callable[[Array], Array]:
        """From `[N, 1]` to a new int64 `[N]` array that the space contains."""
        return lambda index: arrays.adopt(index[:, 0], "int64") + self.start

    def random(self, uniform: Uniform, count: int, unavailable: Array | None) -> Array:
        scores = uniform((count, self.count))
        if unavailable is not None:
            scores = scores - 2.0 * unavailable
        return scores.argmax(1)[:, None]


Actions = ActionBounds | ActionChoices


def actions_from_json(stored: Mapping[str, Any]) -> Actions:
    if "count" in stored:
        return ActionChoices(**stored)
    low, high, shape = (tuple(stored[key]) for key in ("low", "high", "shape"))
    return ActionBounds(low=low, high=high, shape=shape, dtype=stored["dtype"])
