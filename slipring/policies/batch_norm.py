"""Batch normalisation over named tensors, and the training mode that it follows."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from slipring.data.tensors import Tensors

# Starts the names of tensors that belong to a network and are not trained.
FIXED = "fixed."
MOMENTUM = 0.01
EPSILON = 1e-5
_statistics: ContextVar[Tensors | None] = ContextVar("running statistics", default=None)


@contextlib.contextmanager
def training_mode() -> Iterator[Tensors]:
    """Run networks in training mode meanwhile. Yields their new statistics, filled as they run."""
    statistics: Tensors = {}
    token = _statistics.set(statistics)
    try:
        yield statistics
    finally:
        _statistics.reset(token)


def new_statistics() -> Tensors | None:
    """Where a layer puts its running statistics in training mode; None in eval mode."""
    return _statistics.get()


def initial_statistics(layer: str, shape: tuple[int, ...]) -> Tensors:
    # The first batches count equally, so no trace is left of these values.
    start = {"mean": torch.zeros(shape), "variance": torch.ones(shape), "share": torch.ones(())}
    return {f"{FIXED}{layer}.{part}": tensor for part, tensor in start.items()}


def batch_norm(weights: Mapping[str, Tensor], layer: str, x: Tensor) -> Tensor:
    """Float32 `[..., B, size]`, normalised over its rows and then scaled and shifted."""
    scale, shift = weights[f"{layer}.scale"], weights[f"{layer}.shift"]
    names = [f"{FIXED}{layer}.{part}" for part in ("mean", "variance", "share")]
    old_mean, old_variance, share = (weights[name] for name in names)
    if (statistics := new_statistics()) is None:
        return (x - old_mean) * (scale * (old_variance + EPSILON).rsqrt()) + shift
    mean = x.detach().mean(-2, keepdim=True)
    variance = (x.detach() - mean).square().mean(-2, keepdim=True)
    new = old_mean + share * (mean - old_mean), old_variance + share * (variance - old_variance)
    statistics |= zip(names, (*new, (share / (1 + share)).clamp(min=MOMENTUM)), strict=True)
    return _Normalize.apply(x, scale, shift, mean, (variance + EPSILON).rsqrt())


class _Normalize(torch.autograd.Function):
    """Its gradient takes two sums over the rows, where autograd's takes five."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, gain: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, scale, mean, gain)
        return (x - mean) * (gain * scale) + shift

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, gain = ctx.saved_tensors
        normal, rows = (x - mean) * gain, x.shape[-2]
        of_shift, of_scale = (part.sum(-2, keepdim=True) for part in (gradient, gradient * normal))
        of_x = (gradient - (of_shift + normal * of_scale) * (1 / rows)) * (gain * scale)
        return of_x if ctx.needs_input_grad[0] else None, of_scale, of_shift, None, None
