"""The inference server: one forward pass for whatever requests are ready."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slipring.compiling.verification import step_down
from slipring.data.requests import RequestSchema
from slipring.inference.acting import BoardWeights, PolicyForward, PolicyPlan
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.control import Report, notify
from slipring.ipc.inference_ring import RequestReader


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    policy: PolicyPlan
    requests: RequestSchema
    device: str
    # Whether to replay the forward pass as CUDA graphs.
    capture: bool
    # A product's rounding depends on its batch, so a reproducible run serves each slot alone.
    batch_across_slots: bool


class InferenceServer:
    """Answers each request with weights at least as new as any published before it was made."""

    state = "running"
    waiting_on = "requests"
    doing = "serve"

    def __init__(self, plan: ServerPlan, channels: Channels, report: Report) -> None:
        self._plan, self._phase = plan, channels.phase.array()
        self._slots = RequestReader(channels.inference, channels.collector_bells)
        self._batches = self._rows = 0
        # Its kernels go ahead of the learner's. The least number is the highest priority.
        on_gpu = plan.device.startswith("cuda")
        self._stream = torch.cuda.Stream(plan.device, priority=-100) if on_gpu else None
        self._on_stream(self._prepare, channels, report)

    def _on_stream(self, work: Any, *arguments: Any) -> None:
        if self._stream is None:
            work(*arguments)
        else:
            with torch.cuda.stream(self._stream):
                work(*arguments)

    def _prepare(self, channels: Channels, report: Report) -> None:
        plan = self._plan
        self._weights = BoardWeights(plan.policy, channels.weights, plan.device)
        self._forward = PolicyForward(
            plan.policy, self._weights.tensors, plan.requests, sum(channels.envs), plan.device
        )
        if plan.capture:
            try:
                self._forward.capture()
            except Exception as error:
                notify(report, step_down(error, "Capturing the policy", "it is served eagerly"))
        # The first pass loads libraries, which must not look like a hang later.
        self._forward(torch.zeros(1, plan.requests.nbytes, dtype=torch.uint8))

    @property
    def finished(self) -> bool:
        return int(self._phase[0]) == Phase.FINISH

    def step(self) -> bool:
        if pending := self._slots.pending():
            self._on_stream(self._serve, pending)
        return bool(pending)

    def _serve(self, pending: list[int]) -> None:
        self._weights.refresh()
        for slots in [pending] if self._plan.batch_across_slots else [[slot] for slot in pending]:
            requests = torch.as_tensor(self._slots.requests(slots))
            actions = self._slots.arrays.adopt(self._forward(requests))
            self._slots.answer(slots, actions, self._weights.version or 0)
            self._batches += 1
            self._rows += len(actions)

    def stats(self) -> dict[str, Any]:
        batches, rows, latencies = self._batches, self._rows, self._slots.latencies
        p50, p99 = (1000 * np.percentile(latencies, [50, 99])).tolist() if latencies else [None] * 2
        self._batches = self._rows = 0
        latencies.clear()
        return {
            "policy_version": self._weights.version or 0,
            "mean_batch_rows": rows / batches if batches else None,
            "latency_p50_ms": p50,
            "latency_p99_ms": p99,
            "counts": {"batches": batches, "rows": rows},
        }

    def close(self) -> None:
        pass
