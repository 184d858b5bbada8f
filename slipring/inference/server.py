"""The inference server: one forward pass for whatever requests are ready."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slipring.compiling.compiler import Builds
from slipring.compiling.verification import step_down
from slipring.inference.acting import BoardWeights, PolicyForward
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.inference_ring import RequestReader
from slipring.ipc.records import Notice, Report
from slipring.policies.spec import PolicySpec

# About how many compiled passes of a small policy take as long as one eager pass.
EAGER_COST = 4


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    """What a run's inference server needs."""

    policy: PolicySpec
    device: str
    # Whether to compile the forward pass, or on a GPU to replay it as CUDA graphs.
    compile: bool
    # Whether to serve eagerly while the compiler works.
    in_background: bool
    # A product's rounding depends on its batch, so a reproducible run serves each slot alone.
    batch_across_slots: bool


class InferenceServer:
    """The worker that answers collectors' requests in batches.

    It answers each with weights at least as new as any published before the request was made.
    """

    state = "running"
    waiting_on = "requests"
    doing = "serve"

    def __init__(self, spec: ServerSpec, _: Assignment, channels: Channels, report: Report) -> None:
        self._spec, self._phase = spec, channels.phase.array()
        self._slots = RequestReader(channels.inference, channels.collector_bells)
        self._batches = self._rows = 0
        self._report = report
        self._build: Builds | None = None
        # Its kernels go ahead of the learner's. The least number is the highest priority.
        on_gpu = spec.device.startswith("cuda")
        self._stream = torch.cuda.Stream(spec.device, priority=-100) if on_gpu else None
        self._on_stream(self._prepare, channels)

    def _on_stream(self, work: Any, *arguments: Any) -> None:
        if self._stream is None:
            work(*arguments)
        else:
            with torch.cuda.stream(self._stream):
                work(*arguments)

    def _prepare(self, channels: Channels) -> None:
        spec = self._spec
        self._weights = BoardWeights(spec.policy, channels.weights, spec.device)
        self._forward = PolicyForward(
            spec.policy, self._weights.tensors, sum(channels.envs), spec.device
        )
        # Fewer waiting slots than this are served one by one.
        self._least_batched = 2 if spec.batch_across_slots else math.inf
        self._slot_rows = max(rows.stop - rows.start for rows in channels.inference.rows)
        with self._or_eagerly():
            if spec.compile and self._stream:
                self._forward.capture()
            elif spec.compile:
                background = spec.in_background
                self._build = self._forward.start_build(self._slot_rows, background=background)
        self._load_if_due()
        # The first pass loads libraries, which must not look like a hang later.
        self._forward(torch.zeros(1, spec.policy.requests.nbytes, dtype=torch.uint8))

    def _load_if_due(self) -> None:
        if self._build and self._build.due:
            build, self._build = self._build, None
            with self._or_eagerly():
                self._forward.load(self._slot_rows, build)
                self._least_batched = max(self._least_batched, EAGER_COST)

    @contextlib.contextmanager
    def _or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed = f"{'Capturing' if self._stream else 'Compiling'} the policy"
            self._report(Notice(step_down(error, failed, "it is served eagerly")))

    @property
    def finished(self) -> bool:
        return int(self._phase[0]) == Phase.FINISH

    def step(self) -> bool:
        self._load_if_due()
        if pending := self._slots.pending():
            self._on_stream(self._serve, pending)
        return bool(pending)

    def _serve(self, pending: list[int]) -> None:
        self._weights.refresh()
        for slots in [pending] if len(pending) >= self._least_batched else [[s] for s in pending]:
            requests = torch.as_tensor(self._slots.requests(slots))
            answers = self._slots.arrays.adopt(self._forward(requests))
            self._slots.answer(slots, answers, self._weights.version or 0)
            self._batches += 1
            self._rows += len(answers)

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
