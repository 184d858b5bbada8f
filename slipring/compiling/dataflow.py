"""What one real call of a function does to memory, and what each of its effects depends on.

A set of a call's inputs and operations is a bit mask: the inputs first, then the operations.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from slipring.compiling import torch_internals
from slipring.compiling.binding import Function


@dataclass(frozen=True)
class _Line:
    """An input, an operation or the results, with its tensors' storages left out of the text."""

    text: str
    storages: list[int]
    flops: int = 0


class Dataflow:
    """The record of a call. Making one runs the function, and so may change the tensors."""

    def __init__(self, function: Function, tensors: Sequence[Tensor]) -> None:
        self.function, self.tensors = function, tensors
        # Whether it only writes to its inputs: no results, random draws or collectives.
        self.separable = True
        # By storage: what its values depend on now, and where its first input starts.
        self._sources: dict[int, int] = {}
        self._origins: dict[int, int] = {}
        # Holding each storage keeps its id from being used again.
        self._held: list[torch.UntypedStorage] = []
        for index, tensor in enumerate(tensors):
            storage = self._storage(tensor)
            self._sources[storage] = self._sources.get(storage, 0) | 1 << index
            self._origins.setdefault(storage, int(tensor.storage_offset()))
        self._lines, before = [self._line(tensor) for tensor in tensors], dict(self._sources)
        with torch_internals.watching_operations(self._run):
            results = function(*tensors)
        self._lines.append(self._line(results))
        self.separable &= not results
        after = {index: self._storage(tensor) for index, tensor in enumerate(tensors)}
        # For each input that the call writes to, all that its new values depend on.
        self.writes = {
            i: self._sources[s] for i, s in after.items() if self._sources[s] != before[s]
        }
        self.everything = (1 << len(self._lines)) - 1
        self.products = union(1 << i for i, line in enumerate(self._lines) if line.flops)
        self._held.clear()

    def inputs(self, mask: int) -> list[int]:
        return [index for index in range(len(self.tensors)) if mask >> index & 1]

    def flops(self, mask: int) -> int:
        return sum(line.flops for line in self._chosen(mask))

    def describe(self, mask: int) -> str:
        """Those inputs and operations as text, which nothing else in the call affects."""
        numbers: dict[int, int] = {}
        return "\n".join(
            f"{line.text} {[numbers.setdefault(s, len(numbers)) for s in line.storages]}"
            for line in self._chosen(mask)
        )

    def _chosen(self, mask: int) -> Iterator[_Line]:
        return (line for index, line in enumerate(self._lines) if mask >> index & 1)

    def _storage(self, tensor: Tensor) -> int:
        self._held.append(storage := tensor.untyped_storage())
        return id(storage)

    def _line(self, tree: Any) -> _Line:
        storages = []

        def mention(tensor: Tensor) -> str:
            storages.append(storage := self._storage(tensor))
            start = tensor.storage_offset() - self._origins.get(storage, 0)
            constant = "" if storage in self._sources else tensor.tolist()
            return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {start} {constant}"

        return _Line(repr(torch_internals.map_tensors(mention, tree)), storages)

    def _run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        read = self._line((args, kwargs))
        result = operation(*args, **kwargs)
        changed = torch_internals.changed_arguments(operation, args, kwargs)
        made = {self._storage(tensor) for tensor in torch_internals.tensors_in(result)}
        written = (made - {*read.storages}) | {self._storage(tensor) for tensor in changed}
        if made and not written:
            # A view. Whatever reads it mentions its layout.
            return result
        draws = torch.Tag.nondeterministic_seeded in operation.tags
        self.separable &= bool(written) and not draws and operation.namespace in ("aten", "prims")
        sources = union(self._sources.get(storage, 0) for storage in read.storages)
        self._sources |= dict.fromkeys(written, sources | 1 << len(self._lines))
        wrote = self._line(result)
        flops = torch_internals.count_flops(operation, args, kwargs, result)
        text = f"{operation} {read.text} {wrote.text}"
        self._lines.append(_Line(text, read.storages + wrote.storages, flops))
        return result


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)
