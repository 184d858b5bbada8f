"""FlashSAC's network: residual blocks with batch norm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.data.tensors import Tensors
from slipring.policies.batch_norm import batch_norm
from slipring.policies.mlp import Mlp, unit_mean_square

# How much wider a block is inside.
EXPANSION = 4
RMS_EPSILON = 1e-6


def block_sizes(widths: Sequence[int]) -> tuple[int, ...]:
    """The hidden layers of a `ResidualNet` that has one block for each of the equal `widths`."""
    return (widths[0], *(size for width in widths for size in (EXPANSION * width, width)))


@dataclass(frozen=True, kw_only=True)
class ResidualNet(Mlp):
    """Batch norm on the input, a linear layer, residual blocks, RMS norm and the output layer.

    A block is two of `Mlp`'s hidden layers, plus its input. The input's norm is that of layer 0,
    and the RMS norm that of the output layer.
    """

    def _norms(self) -> dict[str, int]:
        widths = (self.sizes[0], *self.sizes[2:-1])
        return {f"{self.name}.{layer}": width for layer, width in enumerate(widths)}

    @property
    def _rms_scale(self) -> str:
        return f"{self.name}.{self._last}.scale"

    def initial(self, generator: torch.Generator) -> Tensors:
        return super().initial(generator) | {
            self._rms_scale: torch.ones(*self._stack, 1, self.sizes[-2])
        }

    def constrain(self, weights: Tensors) -> Tensors:
        weights = super().constrain(weights)
        if self.unit_norm and self._rms_scale in weights:
            return weights | unit_mean_square(weights, self._rms_scale)
        return weights

    def trunk(self, weights: Mapping[str, Tensor], x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x.expand(*weights[f"{self.name}.0.scale"].shape[:-2], -1, -1)
        x = self._linear(weights, 0, batch_norm(weights, f"{self.name}.0", x), dtype).float()
        for layer in range(1, self._last, 2):
            x = x + self._hidden(weights, layer + 1, self._hidden(weights, layer, x, dtype), dtype)
        gain = (x.square().mean(-1, keepdim=True) + RMS_EPSILON).rsqrt()
        return x * gain * weights[self._rms_scale]
