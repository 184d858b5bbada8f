"""A policy's forward pass over packed requests, with weights that follow the board."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slipring.compiling.cuda import capture
from slipring.compiling.verification import Call, verify
from slipring.data.examples import fill_randomly
from slipring.data.observations import flatten_leaves
from slipring.data.requests import RequestSchema
from slipring.ipc.weight_board import WeightBoard, WeightReader


@dataclass(frozen=True, kw_only=True)
class PolicyPlan:
    act: Callable[..., Tensor]
    # The policy's tensors, in their order on the weight board.
    shapes: dict[str, tuple[int, ...]]


class BoardWeights:
    """A private copy of the latest published weights. It changes only in `refresh`."""

    def __init__(self, policy: PolicyPlan, board: WeightBoard, device: str) -> None:
        self._board = WeightReader(board)
        sizes = [math.prod(shape) for shape in policy.shapes.values()]
        self._staged = torch.zeros(sum(sizes))
        self._staged_array = self._staged.numpy()
        # On the CPU this is the staged tensor itself, and copying one to the other costs nothing.
        self._flat = self._staged.to(device)
        parts = zip(policy.shapes.items(), self._flat.split(sizes), strict=True)
        self.tensors = {name: part.view(shape) for (name, shape), part in parts}
        # The updates behind them; None before the first publication.
        self.version: int | None = None

    def refresh(self) -> None:
        if (version := self._board.read(self._staged_array)) is not None:
            self._flat.copy_(self._staged)
            self.version = version


class PolicyForward:
    """The forward pass. Once captured at a few sizes, a batch takes the smallest that fits."""

    def __init__(
        self,
        policy: PolicyPlan,
        weights: Mapping[str, Tensor],
        schema: RequestSchema,
        most_rows: int,
        device: str,
    ) -> None:
        self._act, self._weights, self._schema = policy.act, weights, schema
        self._batch = torch.zeros(most_rows, schema.nbytes, dtype=torch.uint8, device=device)
        self._bind = functools.lru_cache(256)(self._pass_over)
        self._captured: dict[int, Call] = {}

    def capture(self) -> None:
        """Replay CUDA graphs from now on, unless capturing one fails or it disagrees."""
        sizes = sorted({-(-len(self._batch) // 2**halvings) for halvings in range(5)})
        tensors, generator = {**self._weights, "requests": self._batch}, np.random.default_rng(0)

        def randomize() -> None:
            requests = np.zeros(self._batch.shape, np.uint8)
            fill_randomly(requests, self._schema.columns, generator)
            self._batch.copy_(torch.from_numpy(requests))
            for weight in self._weights.values():
                # Positive, as a variance must be, and small enough to saturate nothing.
                values = generator.random(weight.shape, np.float32) / max(weight.shape, default=1)
                weight.copy_(torch.as_tensor(values))

        captured = {}
        for size in sizes:
            eager = self._pass_over(size)[1]
            captured[size] = capture(eager)
            verify(captured[size], eager, tensors, randomize)
        self._captured = captured

    def __call__(self, requests: Tensor) -> Tensor:
        """The result lasts until the next call."""
        count = len(requests)
        rows, run = self._bind(count)
        rows.copy_(requests, non_blocking=True)
        for size, replay in self._captured.items():
            if size >= count:
                return replay()[0][:count]
        return run()[0]

    def _pass_over(self, count: int) -> tuple[Tensor, Call]:
        """The first `count` rows of the batch, and the pass that reads them."""
        rows, schema = self._batch[:count], self._schema
        *views, noise = (column.view(rows) for column in schema.columns)
        leaves, rest = views[: len(schema.layout.actor)], views[len(schema.layout.actor) :]
        action_info = {
            offer.name: view for offer, view in zip(schema.layout.action_info, rest, strict=True)
        }

        @torch.inference_mode()
        def run() -> tuple[Tensor]:
            return (self._act(self._weights, flatten_leaves(leaves), noise, **action_info),)

        return rows, run
