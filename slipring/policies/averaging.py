"""Means over data-parallel learners, for code that does not know whether there are any."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

Mean = Callable[[Tensor], Tensor]

_mean: ContextVar[Mean | None] = ContextVar("mean over learners", default=None)


def average(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's mean over the learners, in one collective. They must share a dtype."""
    if (mean := _mean.get()) is None:
        return list(tensors)
    flat = mean(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextlib.contextmanager
def averaging(mean: Mean | None) -> Iterator[None]:
    token = _mean.set(mean)
    try:
        yield
    finally:
        _mean.reset(token)
