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
        whole = np.dtype(self.dtype).kind != "f"
        exact = (
            "float64"
            if self.dtype == "float64" or np.abs(ends).max() * whole > 2**24
            else "float32"
        )
        # Whole numbers share the range evenly, the two at its ends too.
        radius = ends[1] / 2 - ends[0] / 2 + whole / 2
        low, high, centre, reach = (
            arrays.adopt(values, exact) for values in (*ends, ends[1] / 2 + ends[0] / 2, radius)
        )

        def scale(unit: Array) -> Array:
            # Rounding can step just outside the bounds.
            actions = arrays.xp.minimum(arrays.xp.maximum(unit * reach + centre, low), high)
            actions = actions.round() if whole else actions
            return arrays.adopt(actions.reshape(-1, *self.shape), self.dtype)

        return scale

    def in_float32(self) -> "ActionBounds":
        """These bounds for float32 actions in place of float64 ones, rounded inwards."""
        if self.dtype != "float64":
            return self
        low, high = np.array([self.low, self.high], np.float32)
        low = np.where(low < np.array(self.low), np.nextafter(low, high), low)
        high = np.where(high > np.array(self.high), np.nextafter(high, low), high)
        ends = {"low": tuple(low.tolist()), "high": tuple(high.tolist())}
        return ActionBounds(**ends, shape=self.shape, dtype="float32")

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
