"""Where each observation leaf lies: in packed bytes, and in a network's input columns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

KeyPath = tuple[str, ...]
Groups = str | Sequence[str] | None

# The group name of an observation that is one array and not a dictionary.
PLAIN_KEY = "obs"
# The action info that may come with an observation: which actions cannot be taken, `[A]`, and the
# features of each action, `[A, F]`.
UNAVAILABLE, CANDIDATES = "unavailable", "candidates"
# The key of `info` that each comes from.
ACTION_INFO_KEYS = {UNAVAILABLE: "action_mask", CANDIDATES: "action_features"}


def convert_action_info(name: str, value: Any) -> Any:
    """Action info from the form that `info` has to the stored one, or back.

    A mask is nonzero where an action is available, and is stored as true where it is not.
    """
    return value == 0 if name == UNAVAILABLE else value


def leaf_name(path: KeyPath) -> str:
    return ".".join(path) or PLAIN_KEY


def select_groups(paths: Sequence[KeyPath], groups: Groups) -> tuple[int, ...]:
    """Indices into `paths` of the leaves that `groups` select, in the groups' order."""
    if groups is None:
        return tuple(range(len(paths)))
    wanted = [groups] if isinstance(groups, str) else list(groups)
    if not wanted:
        raise ValueError("the list of observation groups is empty; null selects everything")
    names = [leaf_name(path) for path in paths]
    owners: dict[int, str] = {}
    for group in wanted:
        found = [i for i, name in enumerate(names) if f"{name}.".startswith(f"{group}.")]
        if not found:
            raise KeyError(f"no observation group {group!r}; there are: {', '.join(names)}")
        for index in found:
            if index in owners:
                raise ValueError(f"observation groups {owners[index]!r} and {group!r} overlap")
            owners[index] = group
    return tuple(owners)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True, kw_only=True)
class Column:
    """One typed array inside a packed row of bytes."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    offset: int
    # For a discrete space, each value's lowest class and number of classes.
    classes: tuple[tuple[int, int], ...] = ()
    # For an image, the axis of its height. Its width follows; all others are channels.
    image_axis: int | None = None
    # The values of an image that networks see as 0 and as 1.
    bounds: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return leaf_name(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def end(self) -> int:
        return self.offset + self.size * self.itemsize

    def view(self, packed: Any) -> Any:
        """A `[..., *shape]` view into `packed`, a uint8 array or tensor of `[..., bytes]`."""
        if isinstance(packed, np.ndarray):
            dtype: Any = self.dtype
        else:
            import torch

            dtype = getattr(torch, self.dtype)
        values = packed[..., self.offset : self.end].view(dtype)
        return values.reshape((*packed.shape[:-1], *self.shape))

    def pick(self, observation: Any) -> Any:
        """This leaf of a nested observation."""
        for key in self.path:
            observation = observation[int(key) if isinstance(observation, tuple | list) else key]
        return observation

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        tuples: dict[str, Any] = {name: tuple(stored[name]) for name in ("path", "shape")}
        tuples["classes"] = tuple(map(tuple, stored["classes"]))
        tuples["bounds"] = stored["bounds"] and tuple(stored["bounds"])
        return cls(**{**stored, **tuples})


def pack_columns(
    specs: Mapping[KeyPath, tuple[tuple[int, ...], str]], start: int = 0
) -> tuple[Column, ...]:
    """Give each (shape, dtype) an offset. The widest types go first, so none needs padding."""
    columns = {}
    for path in sorted(specs, key=lambda path: -np.dtype(specs[path][1]).itemsize):
        shape, dtype = specs[path]
        offset = round_up(start, np.dtype(dtype).itemsize)
        columns[path] = Column(path=path, shape=shape, dtype=dtype, offset=offset)
        start = columns[path].end
    return tuple(columns[path] for path in specs)


def packed_bytes(columns: Sequence[Column]) -> int:
    """The size of a row of `columns`, such that the next row is aligned too."""
    return round_up(max(c.end for c in columns), max(c.itemsize for c in columns))


@dataclass(frozen=True, kw_only=True)
class ObservationLayout:
    """The leaves of an observation, depth first in sorted key order, and who sees which."""

    leaves: tuple[Column, ...]
    actor: tuple[int, ...]
    critic: tuple[int, ...]
    # `UNAVAILABLE` and `CANDIDATES`, where the environment gives them. Packed behind the leaves,
    # they go wherever their observation goes.
    action_info: tuple[Column, ...] = ()
    # The leaf that says which actions are available, where `info` does not.
    mask_leaf: int | None = None

    @cached_property
    def nbytes(self) -> int:
        return packed_bytes([*self.leaves, *self.action_info])

    def action_info_column(self, name: str) -> Column | None:
        return next((column for column in self.action_info if column.name == name), None)

    def has_image(self, selection: Iterable[int]) -> bool:
        return any(self.leaves[index].image_axis is not None for index in selection)

    def width(self, selection: Sequence[int]) -> int:
        """How many input columns the leaves in `selection` make."""
        return sum(self.leaves[index].size for index in selection)

    def columns(self, selection: Sequence[int]) -> list[slice]:
        """Where the leaves in `selection` lie among the flattened values of all leaves."""
        return [slice(self.width(range(i)), self.width(range(i + 1))) for i in selection]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict` and a trip through JSON."""
        return cls(
            leaves=tuple(map(Column.from_json, stored["leaves"])),
            actor=tuple(stored["actor"]),
            critic=tuple(stored["critic"]),
            action_info=tuple(map(Column.from_json, stored["action_info"])),
            mask_leaf=stored["mask_leaf"],
        )

    def can_be_read_as(self, trained: ObservationLayout) -> bool:
        """Whether these are the values that `trained` describes, however it interprets them."""

        def values(columns: Sequence[Column]) -> list[Any]:
            return [(c.path, c.shape, c.dtype, c.classes) for c in columns]

        same = (self.actor, self.critic) == (trained.actor, trained.critic)
        offered = all(each in values(self.action_info) for each in values(trained.action_info))
        return same and offered and values(self.leaves) == values(trained.leaves)
