"""Multilayer perceptrons as pure functions of named tensors, so an update traces as one graph."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from slipring.data.tensors import Tensors
from slipring.policies.batch_norm import FIXED, batch_norm, initial_statistics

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
TINY = 1e-12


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
    # Before each activation, at most one of them.
    layer_norm: bool = False
    batch_norm: bool = False
    # Whether `constrain` holds the weights to fixed norms.
    unit_norm: bool = False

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

    @property
    def _last(self) -> int:
        return len(self.sizes) - 2

    @property
    def _stack(self) -> tuple[int, ...]:
        return () if self.copies is None else (self.copies,)

    def _norms(self) -> dict[str, int]:
        """The name and width of each norm layer."""
        widths = self.sizes[1:-1] if self.layer_norm or self.batch_norm else ()
        return {f"{self.name}.{layer}": width for layer, width in enumerate(widths)}

    def initial(self, generator: torch.Generator) -> Tensors:
        """Weights `[in, out]` and biases `[1, out]`, uniform within 1 / sqrt(in)."""
        weights = {
            f"{self.name}.{layer}.{part}": torch.empty(*self._stack, rows, outputs).uniform_(
                -(inputs**-0.5), inputs**-0.5, generator=generator
            )
            for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes))
            for part, rows in (("weight", inputs), ("bias", 1))
            # Batch norm would subtract a bias again.
            if part == "weight" or layer == self._last or not self.batch_norm
        }
        for layer, width in self._norms().items():
            shape = (*self._stack, 1, width)
            weights |= {f"{layer}.scale": torch.ones(shape), f"{layer}.shift": torch.zeros(shape)}
            weights |= initial_statistics(layer, shape) if self.batch_norm else {}
        return self.constrain(weights)

    def orthogonal(self, generator: torch.Generator, last_gain: float) -> Tensors:
        """Other first weights for a single copy: orthogonal ones, and biases of zero."""
        weights, shapes = {}, list(itertools.pairwise(self.sizes))
        for layer, shape in enumerate(shapes):
            gain = last_gain if layer == len(shapes) - 1 else 2**0.5
            weight = torch.nn.init.orthogonal_(torch.empty(shape), gain, generator)
            weights[f"{self.name}.{layer}.weight"] = weight
            weights[f"{self.name}.{layer}.bias"] = torch.zeros(1, shape[1])
        return weights

    def constrain(self, weights: Tensors) -> Tensors:
        """`weights`, rescaled if `unit_norm` is set.

        Each unit's incoming weights get norm 1, and a norm layer's scale and shift sqrt(width).
        Under batch norm a weight's size changes no output, but as it grows it learns more slowly.
        """
        if not self.unit_norm:
            return weights
        rescaled = {}
        for name in (f"{self.name}.{layer}.weight" for layer in range(self._last + 1)):
            squares = weights[name].square().sum(-2, keepdim=True)
            rescaled[name] = weights[name] * (squares + TINY).rsqrt()
        for layer in self._norms():
            rescaled |= unit_mean_square(weights, f"{layer}.scale", f"{layer}.shift")
        return weights | rescaled

    def first_copy(self, weights: Tensors) -> Tensors:
        """`weights`, such that only the first copy runs."""
        layers = [f"{self.name}.{layer}." for layer in range(len(self.sizes))]
        own = (*layers, *(FIXED + layer for layer in layers))
        return weights | {k: v[:1] for k, v in weights.items() if k.startswith(own) and v.ndim}

    def __call__(
        self, weights: Mapping[str, Tensor], x: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Large hidden layers multiply in `dtype`. Weights and the output layer stay float32."""
        return self.output(weights, self.trunk(weights, x, dtype))

    def trunk(self, weights: Mapping[str, Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
        """All but the output layer."""
        for layer in range(self._last):
            x = self._hidden(weights, layer, x, dtype)
        return x

    def output(self, weights: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
        return self._linear(weights, self._last, hidden, torch.float32)

    def _hidden(
        self, weights: Mapping[str, Tensor], layer: int, x: Tensor, dtype: torch.dtype
    ) -> Tensor:
        x, prefix = self._linear(weights, layer, x, dtype), f"{self.name}.{layer}"
        if self.batch_norm:
            x = batch_norm(weights, prefix, x.float())
        elif self.layer_norm:
            x = functional.layer_norm(x.float(), x.shape[-1:])
            x = x * weights[f"{prefix}.scale"] + weights[f"{prefix}.shift"]
        return _ACTIVATIONS[self.activation](x)

    def _linear(
        self, weights: Mapping[str, Tensor], layer: int, x: Tensor, dtype: torch.dtype
    ) -> Tensor:
        weight, bias = (
            weights[f"{self.name}.{layer}.weight"],
            weights.get(f"{self.name}.{layer}.bias"),
        )
        if dtype != torch.float32 and x.shape[-2:].numel() * weight.shape[-1] < LEAST_REDUCED_WORK:
            dtype = torch.float32
        if dtype != weight.dtype or dtype != x.dtype:
            x, weight = x.to(dtype), weight.to(dtype)
        if bias is None:
            return x @ weight if weight.ndim == 2 else _each_copy(x, weight)
        return _affine(x, weight, bias if bias.dtype == dtype else bias.to(dtype))


def unit_mean_square(weights: Mapping[str, Tensor], *names: str) -> Tensors:
    """Those `[..., size]` tensors, rescaled together to a norm of sqrt(size)."""
    first, *others = (weights[name].square() for name in names)
    factor = (sum(others, first).mean(-1, keepdim=True) + TINY).rsqrt()
    return {name: weights[name] * factor for name in names}


def _each_copy(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.expand(len(weight), -1, -1), weight)


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    outputs = weight.shape[-1]
    if weight.ndim == 2:
        if 1 < outputs < NARROW:
            return torch.addmm(bias.T, weight.T.contiguous(), x.T).T
        return torch.addmm(bias, x, weight)
    if outputs == 1:
        # A sum fuses with the layer before it; a one-column product does not.
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return _each_copy(x, weight) + bias
