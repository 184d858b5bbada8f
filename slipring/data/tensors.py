"""Named tensors, and their values as one flat tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    """A new one-dimensional tensor of all their values, in order."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def flat_size(shapes: Mapping[str, Sequence[int]]) -> int:
    """How many values tensors of these shapes have together."""
    return sum(map(math.prod, shapes.values()))


def unflatten(flat: Tensor, shapes: Iterable[Sequence[int]]) -> list[Tensor]:
    """The inverse of `flatten`, as views of `flat`."""
    shapes = list(shapes)
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]
