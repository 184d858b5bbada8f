"""Component functions that most tasks need."""

import torch
from torch import Tensor


def identity(x: Tensor) -> Tensor:
    return x


def squared_norm(x: Tensor) -> Tensor:
    """The sum of each environment's squares."""
    return x.reshape(x.shape[0], -1).square().sum(1)


def alive(x: Tensor) -> Tensor:
    """1 for each environment of any field."""
    return torch.ones(x.shape[0], device=x.device)
