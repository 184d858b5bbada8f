"""A network and an encoder of your own, as ordinary torch modules.

launch-runtime --config pendulum algo.network=examples.own_network:Residual
launch-runtime --config pendulum algo.encoder=examples.own_network:Fourier
"""

import math

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, inputs, outputs, hidden_sizes):
        super().__init__()
        width = hidden_sizes[0]
        self.enter, self.leave = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, size), nn.ReLU(), nn.Linear(size, width)
            )
            for size in hidden_sizes[1:]
        )

    def forward(self, x):
        x = self.enter(x)
        for block in self.blocks:
            x = x + block(x)
        return self.leave(x.relu())


class Fourier(nn.Module):
    """The observations, and sines of fixed random mixtures of them."""

    def __init__(self, shapes):
        super().__init__()
        inputs = sum(math.prod(shape) for shape in shapes.values())
        self.register_buffer("mixtures", torch.randn(inputs, 16) / inputs**0.5)

    def forward(self, leaves):
        x = torch.cat([leaf.flatten(1) for leaf in leaves.values()], 1)
        return torch.cat([x, (x @ self.mixtures).sin()], 1)
