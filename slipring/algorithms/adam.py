"""Gradient descent with Adam, as pure functions of named tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.policies.networks import Tensors

BETAS = (0.9, 0.999)
EPSILON = 1e-8
# Far too small to move a weight. Without it the moments of dead units decay into denormal numbers,
# which slow an update by a sixth; flushing those is a per-thread mode that a caller may not have.
FLOOR = 1e-25


@dataclass(frozen=True)
class Adam:
    """Trains the tensors of a state whose names start with `prefix`."""

    prefix: str

    def initial(self, state: Mapping[str, Tensor]) -> Tensors:
        moments = {
            f"adam.{moment}.{name}": torch.zeros_like(weight)
            for name, weight in self._own(state).items()
            for moment in ("m", "v")
        }
        return moments | self._clock(torch.tensor(1))

    def descend(
        self, loss: Callable[[Tensors], tuple[Tensor, Tensor]], state: Tensors, rate: Tensor
    ) -> tuple[Tensors, Tensor, Tensor]:
        """One step on `loss`, which maps a state to a scalar and one by-product.

        Returns the tensors that change, the loss and the by-product.
        """
        weights = {name: w.detach().requires_grad_() for name, w in self._own(state).items()}
        with torch.enable_grad():
            value, product = loss(state | weights)
            gradients = torch.autograd.grad(value, list(weights.values()))
        rate = rate * state[f"adam.gain.{self.prefix}"]
        epsilon = state[f"adam.epsilon.{self.prefix}"]
        changed = self._clock(state[f"adam.step.{self.prefix}"] + 1)
        for name, gradient in zip(weights, gradients, strict=True):
            m = BETAS[0] * state[f"adam.m.{name}"] + (1 - BETAS[0]) * gradient + FLOOR
            v = BETAS[1] * state[f"adam.v.{name}"] + (1 - BETAS[1]) * gradient.square() + FLOOR
            changed[f"adam.m.{name}"], changed[f"adam.v.{name}"] = m, v
            changed[name] = state[name] - rate * m / (v.sqrt() + epsilon)
        return changed, value.detach(), product.detach()

    def _own(self, state: Mapping[str, Tensor]) -> Tensors:
        return {k: v for k, v in state.items() if f"{k}.".startswith(f"{self.prefix}.")}

    def _clock(self, step: Tensor) -> Tensors:
        """The bias corrections of the coming step, folded into two scalars.

        They are worked out one step early and kept in the state. Otherwise the compiler moves
        the powers into the loop over the weights, which triples its time.
        """
        root = (1 - BETAS[1] ** step.double()).sqrt()
        return {
            f"adam.step.{self.prefix}": step,
            f"adam.gain.{self.prefix}": (root / (1 - BETAS[0] ** step.double())).float(),
            f"adam.epsilon.{self.prefix}": (EPSILON * root).float(),
        }
