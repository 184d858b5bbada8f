"""Gradient descent with Adam, as pure functions of named tensors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from slipring.policies.networks import Tensors

BETAS = (0.9, 0.999)
EPSILON = 1e-8


def initial_moments(weights: Mapping[str, Tensor]) -> Tensors:
    return {
        f"adam.{moment}.{name}": torch.zeros_like(weight)
        for name, weight in weights.items()
        for moment in ("m", "v")
    }


def descend(
    loss: Callable[[Tensors], tuple[Tensor, Tensor]],
    state: Tensors,
    prefix: str,
    step: Tensor,
    learning_rate: Tensor,
) -> tuple[Tensors, Tensor, Tensor]:
    """One Adam step, number `step` from 1, on the tensors whose names start with `prefix`.

    `loss` maps a state to a scalar and one by-product. Returns the new weights and moments, the
    loss and the by-product.
    """
    weights = {k: v.detach().requires_grad_() for k, v in state.items() if k.startswith(prefix)}
    with torch.enable_grad():
        value, product = loss(state | weights)
        gradients = torch.autograd.grad(value, list(weights.values()))
    # The bias corrections fold into two scalars, which leaves one root and one division a weight.
    root = (1 - BETAS[1] ** step).sqrt()
    rate, epsilon = learning_rate * root / (1 - BETAS[0] ** step), EPSILON * root
    changed = {}
    for name, gradient in zip(weights, gradients, strict=True):
        m = BETAS[0] * state[f"adam.m.{name}"] + (1 - BETAS[0]) * gradient
        v = BETAS[1] * state[f"adam.v.{name}"] + (1 - BETAS[1]) * gradient.square()
        changed[f"adam.m.{name}"], changed[f"adam.v.{name}"] = m, v
        changed[name] = state[name] - rate * m / (v.sqrt() + epsilon)
    return changed, value.detach(), product.detach()
