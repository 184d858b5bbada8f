"""`Transition` and `TransitionBatch`: one row and B rows of the same fields."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, overload

import safetensors.torch
import torch

from slipring.data.fields import FIELDS, OBSERVED, Fields
from slipring.data.layout import KeyPath
from slipring.data.observations import nest

FORMAT_VERSION = 1
_VERSION_KEY = "slipring_transitions"


class _Rows(Fields):
    """Shape checks and device moves, written once over the fields."""

    _batch_dims: ClassVar[int]

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        for name in ("state", "action", "reward"):
            if values[name] is None:
                raise TypeError(f"{name} is required, got None")
        for name, fill in (("done", True), ("truncated", False)):
            if values.get(name) is None:
                flags = torch.full_like(self.reward, fill, dtype=torch.bool)
                object.__setattr__(self, name, flags)
        self._check_shapes()

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `items`: fields that are not standard ones go to `extras`."""
        extras = {name: value for name, value in fields.items() if name not in FIELDS}
        return cls(**{name: fields[name] for name in fields if name in FIELDS}, extras=extras)

    def _check_shapes(self) -> None:
        sizes: dict[str, int] = {}
        for name, value in self.items():
            if not hasattr(value, "shape"):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
            standard = name in FIELDS and FIELDS[name]["source"] not in OBSERVED
            dims = ("B",) * self._batch_dims + (FIELDS[name]["dims"] if standard else ())
            shape = tuple(value.shape)
            checked = shape if standard else shape[: len(dims)]
            if len(checked) != len(dims) or any(
                sizes.setdefault(dim, size) != size for dim, size in zip(dims, checked, strict=True)
            ):
                expected = ", ".join(f"{d}={sizes[d]}" if d in sizes else d for d in dims)
                raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}]")
        if self.next_state is not None and self.next_state.shape != self.state.shape:
            raise ValueError(
                f"next_state has shape {list(self.next_state.shape)}, "
                f"expected that of state, {list(self.state.shape)}"
            )

    def items(self) -> Iterator[tuple[str, Any]]:
        """The name and value of each field that is set."""
        yield from ((name, value) for name in FIELDS if (value := getattr(self, name)) is not None)
        yield from self.extras.items()

    def _map(self, change: Callable[[Any], Any]) -> dict[str, Any]:
        return {name: change(value) for name, value in self.items()}

    def to(self, device: torch.device | str) -> Self:
        """A new object with every field on `device`."""
        return self.from_fields(self._map(lambda value: value.to(device)))

    @property
    def device(self) -> torch.device:
        return self.reward.device

    def __len__(self) -> int:
        return self.reward.numel()


class Transition(_Rows):
    """One row: `reward` is a scalar tensor and `action` is `[d]`."""

    _batch_dims = 0


class TransitionBatch(_Rows):
    """B rows: `reward` is `[B]` and `action` is `[B, d]`."""

    _batch_dims = 1

    @overload
    def __getitem__(self, rows: int) -> Transition: ...
    @overload
    def __getitem__(self, rows: slice | list[int] | torch.Tensor) -> TransitionBatch: ...
    def __getitem__(self, rows: Any) -> Transition | TransitionBatch:
        """One row for an integer; a batch for a slice, indices or a mask."""
        values = self._map(lambda value: value[rows])
        return (TransitionBatch if values["reward"].ndim else Transition).from_fields(values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `training.initial_replay` can name."""
        tensors = {}
        for name, value in self.items():
            leaves = [((), value)] if torch.is_tensor(value) else value.items(True, True)
            for key, leaf in leaves:
                label = json.dumps([name, *([key] if isinstance(key, str) else key)])
                tensors[label] = leaf.detach().cpu().clone(memory_format=torch.contiguous_format)
        safetensors.torch.save_file(tensors, path, {_VERSION_KEY: str(FORMAT_VERSION)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """What `save` wrote, on the CPU."""
        fields: dict[str, dict[KeyPath, torch.Tensor]] = {}
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY)
            if version is None:
                raise ValueError(f"{path} was not written by TransitionBatch.save")
            if int(version) > FORMAT_VERSION:
                raise ValueError(f"{path} is from a newer Slipring; upgrade this one")
            for label in file.keys():  # noqa: SIM118
                name, *key = json.loads(label)
                fields.setdefault(name, {})[tuple(key)] = file.get_tensor(label)
        return cls.from_fields({name: nest(leaves) for name, leaves in fields.items()})


def filter_batch_by_bootstrap_mask(batch: TransitionBatch, z: int) -> TransitionBatch:
    """The rows that ensemble head `z` learns from, with every field."""
    if batch.bootstrap_mask is None:
        raise ValueError("this batch has no bootstrap_mask, so it cannot be filtered by head")
    heads = batch.bootstrap_mask.shape[1]
    if not 0 <= z < heads:
        raise IndexError(f"head {z} does not exist: bootstrap_mask has {heads} heads")
    return batch[batch.bootstrap_mask[:, z].bool()]
