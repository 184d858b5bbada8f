"""An action space as a list of parts, and the one mapping from a policy's outputs into it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from slipring.data.arrays import HOST, Array, Arrays

Uniform = Callable[[tuple[int, ...]], Array]
ToEnv = Callable[[Array], Array]
# The bound that stands for none.
NO_BOUND = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class BoxPart:
    """Continuous values between `low` and `high`, which a policy gives in [-1, 1].

    A value that lacks a bound is given in its own units. Either kind is clipped to its bounds.
    """

    # It has no choices to mask.
    count: ClassVar[int] = 0

    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def bounded(self) -> bool:
        return max(map(abs, self.low + self.high)) < NO_BOUND

    def mapping(self, arrays: Arrays, dtype: str) -> ToEnv:
        ends, whole = np.array([self.low, self.high]), np.dtype(dtype).kind != "f"
        wide = dtype == "float64" or (whole and np.abs(ends).max() > 2**24)
        # Whole numbers share the range evenly, the two at its ends too.
        free = (np.abs(ends) >= NO_BOUND).any(0)
        radius = np.where(free, 1, ends[1] / 2 - ends[0] / 2 + whole / 2)
        middle = np.where(free, 0, ends[1] / 2 + ends[0] / 2)
        low, high, centre, reach = (
            arrays.adopt(values, "float64" if wide else "float32")
            for values in (*ends, middle, radius)
        )

        def scale(unit: Array) -> Array:
            # Rounding can step just outside the bounds.
            actions = arrays.xp.minimum(arrays.xp.maximum(unit * reach + centre, low), high)
            return actions.round() if whole else actions

        return scale

    def in_float32(self) -> "BoxPart":
        """These bounds, rounded inwards."""
        low, high = np.array([self.low, self.high], np.float32)
        low = np.where(low < np.array(self.low), np.nextafter(low, high), low)
        high = np.where(high > np.array(self.high), np.nextafter(high, low), high)
        return BoxPart(low=tuple(low.tolist()), high=tuple(high.tolist()))

    def random(self, uniform: Uniform, rows: int, unavailable: Array | None) -> Array:
        return uniform((rows, self.size)) * 2 - 1


@dataclass(frozen=True, kw_only=True)
class DiscretePart:
    """One of `count` choices, which a policy gives as a zero-based index in one column."""

    size: ClassVar[int] = 1
    bounded: ClassVar[bool] = True

    count: int
    start: int = 0

    def mapping(self, arrays: Arrays, dtype: str) -> ToEnv:
        return lambda index: arrays.adopt(index, "int64") + self.start

    def in_float32(self) -> Self:
        return self

    def random(self, uniform: Uniform, rows: int, unavailable: Array | None) -> Array:
        scores = uniform((rows, self.count))
        if unavailable is not None:
            scores = scores - 2.0 * unavailable
        return scores.argmax(1)[:, None]


@dataclass(frozen=True, kw_only=True)
class ActionSpec:
    """An action space. A policy gives its parts side by side, as float32 `[N, size]`."""

    parts: tuple[BoxPart | DiscretePart, ...]
    # Of one action, as the environment takes it.
    shape: tuple[int, ...] = ()
    dtype: str = ""
    # For a Dict by key, or a Tuple by position, the spaces whose parts these are.
    members: tuple[tuple[str | int, "ActionSpec"], ...] = ()

    @classmethod
    def of(cls, members: Mapping[Any, "ActionSpec"]) -> Self:
        parts = tuple(part for member in members.values() for part in member.parts)
        return cls(parts=parts, members=tuple(members.items()))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def count(self) -> int:
        """The choices of all discrete parts, which is the length of an action mask."""
        return sum(part.count for part in self.parts)

    @cached_property
    def columns(self) -> list[slice]:
        """Where each part lies in a policy's action."""
        return _slices(part.size for part in self.parts)

    @cached_property
    def mask_columns(self) -> list[slice]:
        """Where each part's choices lie in an action mask."""
        return _slices(part.count for part in self.parts)

    def mapping(self, arrays: Arrays = HOST) -> ToEnv:
        """A function from `[N, size]` to a new `[N, *shape]` array that the space contains.

        For a Dict or Tuple it gives a dictionary or tuple of such arrays.
        """
        if self.members:
            return self._nested_mapping(arrays)
        first, *others = mappings = [part.mapping(arrays, self.dtype) for part in self.parts]

        def joined(action: Array) -> Array:
            pairs = zip(mappings, self.columns, strict=True)
            return arrays.xp.concatenate([to_env(action[:, own]) for to_env, own in pairs], 1)

        to_env = joined if others else first
        return lambda action: arrays.adopt(to_env(action).reshape(-1, *self.shape), self.dtype)

    def _nested_mapping(self, arrays: Arrays) -> ToEnv:
        columns = _slices(member.size for _, member in self.members)
        mappings = {
            key: (m.mapping(arrays), c) for (key, m), c in zip(self.members, columns, strict=True)
        }

        def to_env(action: Array) -> Any:
            values = {key: inner(action[:, own]) for key, (inner, own) in mappings.items()}
            return tuple(values.values()) if 0 in values else values

        return to_env

    def random(
        self, uniform: Uniform, rows: int, unavailable: Array | None, arrays: Arrays = HOST
    ) -> Array:
        """Uniform actions among the available ones, as a policy would give them."""
        parts = [
            part.random(uniform, rows, None if unavailable is None else unavailable[:, own])
            for part, own in zip(self.parts, self.mask_columns, strict=True)
        ]
        return arrays.adopt(arrays.xp.concatenate(parts, 1), "float32")

    def in_float32(self) -> Self:
        """This space, with float32 in place of float64."""
        if self.members:
            return self.of({key: member.in_float32() for key, member in self.members})
        if self.dtype != "float64":
            return self
        parts = tuple(part.in_float32() for part in self.parts)
        return dataclasses.replace(self, parts=parts, dtype="float32")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        if stored["members"]:
            return cls.of({key: cls.from_json(member) for key, member in stored["members"]})
        parts = tuple(
            DiscretePart(**part)
            if "count" in part
            else BoxPart(low=tuple(part["low"]), high=tuple(part["high"]))
            for part in stored["parts"]
        )
        return cls(parts=parts, shape=tuple(stored["shape"]), dtype=stored["dtype"])


def _slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
