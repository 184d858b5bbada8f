"""Means over data-parallel learners, for code that does not know whether there are any."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor

from slipring.data.tensors import flatten, unflatten

Mean = Callable[[Tensor], Tensor]

_mean: ContextVar[Mean | None] = ContextVar("mean over learners", default=None)


def average(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor's mean over the learners, in one collective. They must share a dtype."""
    if (mean := _mean.get()) is None:
        return list(tensors)
    return unflatten(mean(flatten(tensors)), (tensor.shape for tensor in tensors))


@contextlib.contextmanager
def averaging(mean: Mean | None) -> Iterator[None]:
    """A context in which `average` uses `mean`. With None there is one learner."""
    token = _mean.set(mean)
    try:
        yield
    finally:
        _mean.reset(token)
