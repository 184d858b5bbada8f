"""Networks as pure functions of named tensors, so that a whole update traces as one graph."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """A ReLU network whose weights are `{name}.{layer}.weight` and `.bias` in a mapping.

    With `copies`, that many independent networks run as one batched product, and `[B, in]`
    gives `[copies, B, out]`.
    """

    name: str
    sizes: tuple[int, ...]
    copies: int | None = None
    # Hidden layers multiply in this type. Weights and the output layer stay float32.
    dtype: torch.dtype = torch.float32

    @property
    def size(self) -> int:
        """The number of weights and biases."""
        return (self.copies or 1) * sum((a + 1) * b for a, b in itertools.pairwise(self.sizes))

    @property
    def units(self) -> int:
        """The number of values that one row's pass computes."""
        return (self.copies or 1) * sum(self.sizes)

    def initial(self, generator: torch.Generator) -> Tensors:
        """Weights `[in, out]` and biases `[1, out]`, uniform within 1 / sqrt(in)."""
        stack = () if self.copies is None else (self.copies,)
        return {
            f"{self.name}.{layer}.{part}": torch.empty(*stack, rows, outputs).uniform_(
                -(inputs**-0.5), inputs**-0.5, generator=generator
            )
            for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes))
            for part, rows in (("weight", inputs), ("bias", 1))
        }

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        last = len(self.sizes) - 2
        for layer in range(last + 1):
            weight = weights[f"{self.name}.{layer}.weight"]
            bias = weights[f"{self.name}.{layer}.bias"]
            dtype = self.dtype if layer < last else torch.float32
            if dtype != weight.dtype or dtype != x.dtype:
                x, weight, bias = x.to(dtype), weight.to(dtype), bias.to(dtype)
            x = _affine(x, weight, bias)
            if layer < last:
                x = x.relu_()
        return x


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.ndim == 2:
        return torch.addmm(bias, x, weight)
    if weight.shape[-1] == 1:
        # A sum fuses with the layer before it; a one-column product does not.
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return torch.bmm(x.expand(len(weight), -1, -1), weight) + bias
