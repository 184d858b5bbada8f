"""Prioritised sampling: a tree of sums with 32 children to a node, in tensors.

A draw and an update each touch one row of 32 for each level, so a batch costs the logarithm of the
replay's size. Parents are summed again from their children, so rounding never builds up.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from slipring.data.layout import round_up

FAN = 32
# Added to an error, so that no row is left out for good.
FLOOR = 1e-6


class Priorities:
    """A sum tree with a priority for each place in a replay. A place that holds no row has zero."""

    def __init__(self, capacity: int, device: str) -> None:
        # The leaves come first, and the last level is one node's children.
        self.levels = [torch.zeros(round_up(capacity, FAN), device=device)]
        while len(self.levels[-1]) > FAN:
            size = round_up(len(self.levels[-1]) // FAN, FAN)
            self.levels.append(torch.zeros(size, device=device))
        # The highest so far, which a new row gets.
        self.highest = torch.ones((), device=device)

    def fill(self, places: slice, values: Tensor | float) -> None:
        start, stop = places.start, places.stop
        self.levels[0][start:stop] = values
        for children, parents in itertools.pairwise(self.levels):
            start, stop = start // FAN, -(-stop // FAN)
            torch.sum(children.view(-1, FAN)[start:stop], 1, out=parents[start:stop])


def draw(
    index: Tensor, weight: Tensor, uniform: Tensor, exponent: Tensor, *levels: Tensor
) -> tuple[()]:
    """Fill `index` with one place from each equal slice of the total, and `weight` to suit."""
    # In floats, whose reductions are several times as fast as those of long integers.
    count, places = len(index), torch.arange(FAN, dtype=torch.float32, device=index.device)
    mass = (torch.arange(count, device=index.device) + uniform) * (levels[-1].sum() / count)
    node = torch.zeros_like(index)
    for level in reversed(levels):
        children = level.view(-1, FAN)[node]
        before = children.cumsum(1) - children
        # The last child that begins at or below the mass and is not empty: however the sums
        # round, that is a place with a row. The first such child begins at exactly zero.
        filled = torch.where(children > 0, places, 0.0)
        child = torch.where(before <= mass[:, None], filled, 0.0).amax(1).long()
        mass = mass - before.gather(1, child[:, None]).squeeze(1)
        node = node * FAN + child
    chosen = levels[0][node]
    index.copy_(node)
    weight.copy_((chosen.min() / chosen) ** exponent)
    return ()


def reassess(
    index: Tensor, errors: Tensor, exponent: Tensor, highest: Tensor, levels: Sequence[Tensor]
) -> None:
    """Set the priorities of a drawn batch from its errors."""
    values = torch.where(errors.isfinite(), (errors + FLOOR) ** exponent, levels[0][index])
    highest.copy_(torch.maximum(highest, values.max()))
    levels[0].index_put_((index,), values)
    for children, parents in itertools.pairwise(levels):
        index = index // FAN
        parents.index_put_((index,), children.view(-1, FAN)[index].sum(1))
