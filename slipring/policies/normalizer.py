"""Running observation statistics, kept among an algorithm's named tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.data.tensors import Tensors
from slipring.policies.averaging import average

# The statistics forget over about this many batches, so that they follow the replay.
MEMORY = 1000
LIMIT = 10.0


@dataclass(frozen=True, kw_only=True)
class Normalizer:
    """A running observation normaliser.

    Scales `[B, size]` inputs to zero mean and unit variance; the identity when not enabled.
    """

    name: str
    size: int
    enabled: bool

    def initial(self) -> Tensors:
        if not self.enabled:
            return {}
        return {
            f"{self.name}.mean": torch.zeros(self.size),
            f"{self.name}.variance": torch.ones(self.size),
        }

    def observe(self, state: Mapping[str, Tensor], x: Tensor, batches: Tensor) -> Tensors:
        """The statistics once `x`, which is batch number `batches` from 1, has joined them."""
        if not self.enabled:
            return {}
        mean, variance = state[f"{self.name}.mean"], state[f"{self.name}.variance"]
        share = 1 / batches.clamp(max=MEMORY)
        # In float64, where a large mean does not swallow the variance.
        offsets = (x - mean).double()
        first, second = average([offsets.mean(0), offsets.square().mean(0)])
        shift = first.float()
        spread = torch.lerp(variance, (second - first.square()).clamp(min=0).float(), share)
        return {
            f"{self.name}.mean": mean + share * shift,
            f"{self.name}.variance": spread + share * (1 - share) * shift.square(),
        }

    def __call__(self, state: Mapping[str, Tensor], x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        scale = (state[f"{self.name}.variance"] + 1e-8).rsqrt()
        return ((x - state[f"{self.name}.mean"]) * scale).clamp(-LIMIT, LIMIT)

    def invert(self, state: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The values that give `x`."""
        if not self.enabled:
            return x
        return x * (state[f"{self.name}.variance"] + 1e-8).sqrt() + state[f"{self.name}.mean"]
