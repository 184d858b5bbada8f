"""Multilayer perceptrons as pure functions of named tensors, so an update traces as one graph."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from slipring.data.tensors import Tensors

_ACTIVATIONS = {
    "relu": torch.relu_,
    "silu": functional.silu,
    "elu": functional.elu,
    "tanh": torch.tanh,
}
# A product of fewer multiplications is faster in float32: a bfloat16 one costs more to set up.
LEAST_REDUCED_WORK = 2**19
# With fewer outputs than this, MKL is up to seven times as fast on the transposed product.
NARROW = 16


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """A network whose weights are `{name}.{layer}.weight` and `.bias` in a mapping.

    With `copies`, that many independent networks run as one batched product, and `[B, in]`
    gives `[copies, B, out]`.
    """

    name: str
    sizes: tuple[int, ...]
    copies: int | None = None
    activation: str = "relu"
    layer_norm: bool = False

    @property
    def size(self) -> int:
        """The number of weights and biases."""
        return (self.copies or 1) * sum((a + 1) * b for a, b in itertools.pairwise(self.sizes))

    @property
    def work(self) -> int:
        """The multiplications in one row's pass."""
        return self.size

    @property
    def units(self) -> int:
        """The number of values that one row's pass computes."""
        return (self.copies or 1) * sum(self.sizes)

    def initial(self, generator: torch.Generator) -> Tensors:
        """Weights `[in, out]` and biases `[1, out]`, uniform within 1 / sqrt(in)."""
        stack = () if self.copies is None else (self.copies,)
        weights = {
            f"{self.name}.{layer}.{part}": torch.empty(*stack, rows, outputs).uniform_(
                -(inputs**-0.5), inputs**-0.5, generator=generator
            )
            for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes))
            for part, rows in (("weight", inputs), ("bias", 1))
        }
        for layer, width in enumerate(self.sizes[1:-1] if self.layer_norm else ()):
            weights[f"{self.name}.{layer}.scale"] = torch.ones(*stack, 1, width)
            weights[f"{self.name}.{layer}.shift"] = torch.zeros(*stack, 1, width)
        return weights

    def orthogonal(self, generator: torch.Generator, last_gain: float) -> Tensors:
        """Other first weights for a single copy: orthogonal ones, and biases of zero."""
        weights, shapes = {}, list(itertools.pairwise(self.sizes))
        for layer, shape in enumerate(shapes):
            gain = last_gain if layer == len(shapes) - 1 else 2**0.5
            weight = torch.nn.init.orthogonal_(torch.empty(shape), gain, generator)
            weights[f"{self.name}.{layer}.weight"] = weight
            weights[f"{self.name}.{layer}.bias"] = torch.zeros(1, shape[1])
        return weights

    def first_copy(self, weights: Tensors) -> Tensors:
        """`weights`, such that only the first copy runs."""
        layers = tuple(f"{self.name}.{layer}." for layer in range(len(self.sizes)))
        return weights | {k: v[:1] for k, v in weights.items() if k.startswith(layers)}

    def __call__(
        self, weights: Mapping[str, Tensor], x: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Large hidden layers multiply in `dtype`. Weights and the output layer stay float32."""
        last = len(self.sizes) - 2
        for layer in range(last + 1):
            prefix = f"{self.name}.{layer}"
            weight, bias = weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]
            kind = dtype if layer < last else torch.float32
            if kind != torch.float32 and x.shape[-2:].numel() * bias.shape[-1] < LEAST_REDUCED_WORK:
                kind = torch.float32
            if kind != weight.dtype or kind != x.dtype:
                x, weight, bias = x.to(kind), weight.to(kind), bias.to(kind)
            x = _affine(x, weight, bias)
            if layer < last:
                if self.layer_norm:
                    x = functional.layer_norm(x.float(), x.shape[-1:])
                    x = x * weights[f"{prefix}.scale"] + weights[f"{prefix}.shift"]
                x = _ACTIVATIONS[self.activation](x)
        return x


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    outputs = weight.shape[-1]
    if weight.ndim == 2:
        if 1 < outputs < NARROW:
            return torch.addmm(bias.T, weight.T.contiguous(), x.T).T
        return torch.addmm(bias, x, weight)
    if outputs == 1:
        # A sum fuses with the layer before it; a one-column product does not.
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return torch.bmm(x.expand(len(weight), -1, -1), weight) + bias
