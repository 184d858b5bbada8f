"""A GRU or LSTM over the actor's observations, as pure functions of named weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.configs.schema import NetworkConfig
from slipring.data.layout import ObservationLayout
from slipring.data.tensors import Tensors
from slipring.policies.network import Network

NAME = "memory"


class RecurrentLayer(Network):
    """The recurrent layer of `algo.memory`, with torch's equations and order of gates.

    As a `Network` it is the layer's encoder and input weights, which need no loop over time.
    A carry is `[B, carry_size]`: the output, and for an LSTM then the cell.
    """

    def __init__(self, config: NetworkConfig, layout: ObservationLayout) -> None:
        self._lstm, self.width = config.memory == "lstm", config.memory_size
        self._gates = self.width * (4 if self._lstm else 3)
        linear = dataclasses.replace(config, memory=None, network="mlp", hidden_sizes=())
        super().__init__(NAME, linear, layout, outputs=self._gates)
        self.carry_size = self.width * (2 if self._lstm else 1)
        self.size += (self.width + 1) * self._gates
        self.work += self.width * self._gates
        self.units += 2 * self._gates

    def initial(self, generator: torch.Generator) -> Tensors:
        weight, bias = torch.empty(self.width, self._gates), torch.zeros(self._gates)
        for gate in weight.split(self.width, 1):
            gate.copy_(torch.nn.init.orthogonal_(torch.empty(gate.shape), generator=generator))
        # The second gate is the one that keeps the past, in either kind.
        bias[self.width : 2 * self.width] = 1
        own = {f"{NAME}.recurrent.weight": weight, f"{NAME}.recurrent.bias": bias}
        return super().initial(generator) | own

    def step(self, weights: Mapping[str, Tensor], seen: Any, carry: Tensor) -> Tensor:
        """The carry after one step, in which it saw the actor's observations `seen`."""
        return self._cell(weights, self(weights, seen), carry)

    def unroll(
        self, weights: Mapping[str, Tensor], seen: Any, stored: Tensor, restarts: Tensor
    ) -> Tensor:
        """The carries after each step of S sequences of T steps, `[S * T, carry_size]`.

        `seen` has those rows, a sequence at a time. The first step of each, and each step at which
        the `[S, T]` mask `restarts` is set, starts from its `stored` carry, `[S, T, carry_size]`.
        """
        inputs, carry, carries = self(weights, seen).unflatten(0, restarts.shape), stored[:, 0], []
        for x, given, restart in zip(
            *(t.unbind(1) for t in (inputs, stored, restarts)), strict=True
        ):
            carry = self._cell(weights, x, torch.where(restart[:, None], given, carry))
            carries.append(carry)
        return torch.stack(carries, 1).flatten(0, 1)

    def output(self, carry: Tensor) -> Tensor:
        return carry[:, : self.width]

    def _cell(self, weights: Mapping[str, Tensor], inputs: Tensor, carry: Tensor) -> Tensor:
        before, weight = self.output(carry), weights[f"{NAME}.recurrent.weight"]
        recurrent = torch.addmm(weights[f"{NAME}.recurrent.bias"], before, weight)
        if self._lstm:
            enter, keep, new, show = (inputs + recurrent).chunk(4, 1)
            cell = keep.sigmoid() * carry[:, self.width :] + enter.sigmoid() * new.tanh()
            return torch.cat([show.sigmoid() * cell.tanh(), cell], 1)
        (reset, keep, new), (past_reset, past_keep, past) = (
            inputs.chunk(3, 1),
            recurrent.chunk(3, 1),
        )
        new = (new + (reset + past_reset).sigmoid() * past).tanh()
        return new + (keep + past_keep).sigmoid() * (before - new)
