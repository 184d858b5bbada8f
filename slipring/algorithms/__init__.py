"""Algorithms: each is its networks and one pure update function."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from slipring.algorithms.sac import Sac
from slipring.configs.schema import AlgoConfig
from slipring.data.layout import ObservationLayout
from slipring.data.transitions import TransitionBatch
from slipring.policies.networks import Tensors


class Algorithm(Protocol):
    """What the runtime needs from an algorithm. It holds no tensors: all state is passed in."""

    # The `TransitionBatch` fields that the replay stores for it.
    fields: tuple[str, ...]
    # The names of the scalars that `update` reports.
    metrics: tuple[str, ...]
    # Standard normal values that `update` takes for each row, and `act` for each observation.
    update_noise: int
    act_noise: int

    def initial_state(self, generator: torch.Generator) -> Tensors:
        """Everything that updates change and checkpoints keep, on the CPU."""

    def memory(self, batch_size: int) -> int:
        """About how many bytes the state and one update take."""

    def work(self, batch_size: int) -> int:
        """About how many multiplications one update takes."""

    def hyperparameters(self) -> dict[str, float]:
        """Numbers that `update` finds as tensors in its state: changing one needs no compile."""

    def update(
        self, state: Tensors, batch: TransitionBatch, noise: Tensor
    ) -> tuple[Tensors, Tensors]:
        """The tensors of `state` that change, and the metrics. Mutates nothing, reads no value.

        Observations in `batch` are float32 `[B, D]`: every leaf, flattened in layout order.
        """

    def policy_weights(self, state: Mapping[str, Tensor]) -> Tensors:
        """The float32 tensors of `state` that `act` reads."""

    def act(
        self, weights: Mapping[str, Tensor], observations: Tensor, noise: Tensor | None
    ) -> Tensor:
        """Actions in [-1, 1] from the actor's raw columns. Without noise, the best guess."""


_ALGORITHMS = {"sac": Sac}


def make_algorithm(
    config: AlgoConfig, layout: ObservationLayout, action_size: int, precision: str = "fp32"
) -> Algorithm:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return _ALGORITHMS[config.name](config, layout, action_size, dtype)
