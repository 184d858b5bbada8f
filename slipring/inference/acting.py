"""A policy's forward pass over packed requests, with weights that follow the board."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.compiling.binding import bind, flat_arguments
from slipring.compiling.compiler import Builds
from slipring.compiling.cuda import capture
from slipring.compiling.verification import Call, verify
from slipring.data.examples import fill_randomly
from slipring.data.tensors import flat_size, unflatten
from slipring.ipc.weight_board import WeightBoard, WeightReader
from slipring.policies.spec import PolicySpec


class BoardWeights:
    """A private copy of the latest published weights. It changes only in `refresh`."""

    def __init__(self, policy: PolicySpec, board: WeightBoard, device: str) -> None:
        self._board = WeightReader(board)
        self._staged = torch.zeros(flat_size(policy.shapes))
        self._staged_array = self._staged.numpy()
        # On the CPU this is the staged tensor itself, and copying one to the other costs nothing.
        self._flat = self._staged.to(device)
        views = unflatten(self._flat, policy.shapes.values())
        self.tensors = dict(zip(policy.shapes, views, strict=True))
        # The updates behind them; None before the first publication.
        self.version: int | None = None

    def refresh(self) -> None:
        if (version := self._board.read(self._staged_array)) is not None:
            self._flat.copy_(self._staged)
            self.version = version


class PolicyForward:
    """The forward pass. A batch takes the smallest compiled or captured size that fits it."""

    def __init__(
        self,
        policy: PolicySpec,
        weights: Mapping[str, Tensor],
        most_rows: int,
        device: str,
    ) -> None:
        self._policy, self._weights, self._schema = policy, weights, policy.requests
        self._batch = torch.zeros(
            most_rows, policy.requests.nbytes, dtype=torch.uint8, device=device
        )
        self._bind = functools.lru_cache(256)(self._pass_over)
        self._fast: dict[int, Call] = {}

    def capture(self) -> None:
        """Replay CUDA graphs from now on, unless capturing one fails or it disagrees."""
        sizes = sorted({-(-len(self._batch) // 2**halvings) for halvings in range(5)})
        self._fast = {size: self._checked(capture(self._bind(size)[1]), size) for size in sizes}

    def start_build(self, size: int, *, background: bool) -> Builds:
        """Begin to compile the pass over `size` rows."""
        call = bind(functools.partial(_answer, self._policy), self._arguments(size))
        return Builds([call], background=background)

    def load(self, size: int, build: Builds) -> None:
        """Run that build for up to `size` rows, unless it failed or it disagrees."""
        (compiled,), tensors = build.load(), flat_arguments(self._arguments(size))
        self._fast = {size: self._checked(functools.partial(compiled, tensors), size)}

    def _checked(self, call: Call, size: int) -> Call:
        generator = np.random.default_rng(0)

        def randomize() -> None:
            requests = np.zeros(self._batch.shape, np.uint8)
            fill_randomly(requests, self._schema.columns, generator)
            self._batch.copy_(torch.from_numpy(requests))
            for weight in self._weights.values():
                # Positive, as a variance must be, and small enough to saturate nothing.
                values = generator.random(weight.shape, np.float32) / max(weight.shape, default=1)
                weight.copy_(torch.as_tensor(values))

        verify(call, self._bind(size)[1], {**self._weights, "requests": self._batch}, randomize)
        return call

    def __call__(self, requests: Tensor) -> Tensor:
        """Packed answers to packed requests. The result lasts until the next call."""
        count = requests.shape[0]
        rows, run = self._bind(count)
        rows.copy_(requests, non_blocking=True)
        for size, call in self._fast.items():
            if size >= count:
                return call()[0] if size == count else call()[0][:count]
        return run()[0]

    def _arguments(self, count: int) -> dict[str, Any]:
        """Those of `_answer`, for the first `count` rows of the batch."""
        rows, schema = self._batch[:count], self._schema
        *views, floats = (column.view(rows) for column in schema.columns)
        leaves, rest = views[: len(schema.leaves)], views[len(schema.leaves) :]
        return {
            "weights": dict(self._weights),
            "leaves": dict(enumerate(leaves)),
            "action_info": {
                c.name: v for c, v in zip(schema.layout.action_info, rest, strict=True)
            },
            "noise": floats[:, : schema.noise_size],
            "carry": floats[:, schema.noise_size :],
        }

    def _pass_over(self, count: int) -> tuple[Tensor, Call]:
        """The first `count` rows of the batch, and the eager pass that reads them."""
        run = functools.partial(_answer, self._policy, **self._arguments(count))
        return self._batch[:count], torch.inference_mode()(run)


def _answer(policy: PolicySpec, *, leaves: dict[int, Tensor], **others: Any) -> tuple[Tensor]:
    return (policy.pack(policy(leaves=[*leaves.values()], **others)).contiguous(),)
