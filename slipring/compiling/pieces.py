"""Splits an in-place function into two pieces that share no matrix product.

An actor's step and a critic's are such pieces when each reads the other's weights from before the
update. A piece is the same function with only some of its writes kept: the compiler drops the rest.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.compiling.binding import Function
from slipring.compiling.dataflow import Dataflow, union

# A smaller share of the multiplications does not pay for waking a second thread.
LEAST_SHARE = 0.15


@dataclass(frozen=True, kw_only=True, eq=False)
class Piece:
    """A function of the inputs that it `reads`, which are a call's by index, and writes to some."""

    function: Function
    reads: list[int]
    writes: frozenset[int]
    # Equal for pieces that compute the same.
    description: str


def whole(flow: Dataflow) -> Piece:
    return Piece(
        function=flow.function,
        reads=flow.inputs(flow.everything),
        writes=frozenset(flow.writes),
        description=flow.describe(flow.everything),
    )


def split(flow: Dataflow, calls: Sequence[Dataflow]) -> list[Piece]:
    """The call as one piece, or as a larger and a smaller that may run at the same time.

    A write that needs no product joins the larger only if another of the `calls` makes it too. So
    the critic's piece of a whole update is the very piece that a critic's update alone gives.
    """
    if not flow.separable:
        return [whole(flow)]
    first, second = _balanced(flow, _independent(flow))
    if flow.flops(_sources(flow, second)) <= LEAST_SHARE * flow.flops(flow.everything):
        return [_piece(flow, flow.writes)]
    shared = {id(other.tensors[i]) for other in calls if other is not flow for i in other.writes}
    for index in flow.writes.keys() - first - second:
        (first if id(flow.tensors[index]) in shared else second).add(index)
    return [_piece(flow, first), _piece(flow, second)]


def _sources(flow: Dataflow, writes: Collection[int]) -> int:
    return union(flow.writes[index] for index in writes)


def _independent(flow: Dataflow) -> list[set[int]]:
    """The writes that need products, in groups that need none of each other's."""
    groups: dict[int, set[int]] = {}
    for index, sources in flow.writes.items():
        if products := sources & flow.products:
            linked = [other for other in groups if other & products]
            members = {index}.union(*(groups.pop(other) for other in linked))
            groups[products | union(linked)] = members
    return [groups[products] for products in sorted(groups, key=flow.flops, reverse=True)]


def _balanced(flow: Dataflow, groups: list[set[int]]) -> list[set[int]]:
    """Groups in falling order of work, dealt into two sets, the larger first."""
    sides: list[set[int]] = [set(), set()]
    for group in groups:
        sides[1] |= group
        sides.sort(key=lambda side: flow.flops(_sources(flow, side)), reverse=True)
    return sides


def _piece(flow: Dataflow, writes: Collection[int]) -> Piece:
    sources = _sources(flow, writes)
    reads = flow.inputs(sources)
    function = _SomeWrites(
        flow.function,
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in flow.tensors],
        reads,
        flow.writes.keys() - writes,
    )
    # Which inputs keep their writes is part of what it computes.
    description = f"{flow.describe(sources)} {[index in writes for index in reads]}"
    return Piece(function=function, reads=reads, writes=frozenset(writes), description=description)


@dataclass(frozen=True)
class _SomeWrites:
    function: Function
    layouts: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    reads: list[int]
    dropped: set[int]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.reads, tensors, strict=True))
        given |= {index: given[index].clone() for index in self.dropped & given.keys()}
        for index, (shape, strides, dtype) in enumerate(self.layouts):
            if index not in given:
                given[index] = torch.empty_strided(shape, strides, dtype=dtype).zero_()
        return self.function(*(given[index] for index in range(len(self.layouts))))
