"""The inference server: one forward pass for whatever requests are ready."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.ipc.channels import Channels, Phase
from slipring.ipc.control import Report
from slipring.ipc.inference_ring import Answerer
from slipring.ipc.weight_board import WeightReader


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    act: Callable[[Mapping[str, Tensor], Tensor, Tensor], Tensor]
    # The policy's tensors, in their order on the weight board.
    shapes: dict[str, tuple[int, ...]]
    observation_size: int
    device: str
    # A product's rounding depends on its batch, so a reproducible run serves each slot alone.
    batch_across_slots: bool


class InferenceServer:
    """Answers each request with weights at least as new as any published before it was made."""

    state = "running"
    waiting_on = "requests"

    def __init__(self, plan: ServerPlan, channels: Channels, report: Report) -> None:
        self._plan, self._phase = plan, channels.phase.array()
        self._slots = Answerer(channels.inference, channels.collector_bells)
        self._board = WeightReader(channels.weights)
        sizes = [math.prod(shape) for shape in plan.shapes.values()]
        self._staged = torch.zeros(sum(sizes))
        self._staged_array = self._staged.numpy()
        # On the CPU this is the staged tensor itself, and copying one to the other costs nothing.
        self._flat = self._staged.to(plan.device)
        parts = zip(plan.shapes.items(), self._flat.split(sizes), strict=True)
        self._weights = {name: part.view(shape) for (name, shape), part in parts}
        self._version = self._batches = self._rows = 0
        # The first pass loads libraries, which must not look like a hang later.
        self._forward(np.zeros((1, channels.inference.requests.shape[1]), np.float32))

    @property
    def finished(self) -> bool:
        return int(self._phase[0]) == Phase.FINISH

    def step(self) -> bool:
        pending = self._slots.pending()
        if not pending:
            return False
        if (version := self._board.read(self._staged_array)) is not None:
            self._flat.copy_(self._staged)
            self._version = version
        for slots in [pending] if self._plan.batch_across_slots else [[slot] for slot in pending]:
            actions = self._forward(self._slots.requests(slots))
            self._slots.answer(slots, actions, self._version)
            self._batches += 1
            self._rows += len(actions)
        return True

    def _forward(self, requests: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            rows = torch.from_numpy(requests).to(self._plan.device)
            observations, noise = rows.tensor_split([self._plan.observation_size], dim=1)
            return self._plan.act(self._weights, observations, noise).cpu().numpy()

    def stats(self) -> dict[str, Any]:
        batches, rows = self._batches, self._rows
        self._batches = self._rows = 0
        return {
            "policy_version": self._version,
            "mean_batch_rows": rows / batches if batches else None,
            "counts": {"batches": batches, "rows": rows},
        }

    def close(self) -> None:
        pass
