"""What is known of each process, and which of them holds the run back."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil


@dataclass(kw_only=True)
class WorkerHealth:
    name: str
    role: str
    pid: int
    epoch: int = 0
    state: str = "starting"
    restarts: int = 0
    # When this life began to work, in Unix time.
    running_since: float | None = None
    silent_s: float = 0.0
    slowest_step_s: float = 0.0
    # The share of the last interval spent asleep, by what was waited for.
    waits: dict[str, float] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    failure: Mapping[str, Any] | None = None
    # Whether it got to the end of its work.
    completed: bool = False
    _process: psutil.Process | None = None

    def hear(self, state: str | None) -> None:
        self.silent_s, self.state = 0.0, state or self.state
        self.completed |= state == "closing"
        if state == "running":
            self.running_since = self.running_since or time.time()

    def take_status(self, status: Mapping[str, Any], figures: Mapping[str, Any]) -> None:
        seconds = max(status["seconds"], 1e-9)
        self.slowest_step_s = status["slowest_step_s"]
        self.waits = {reason: waited / seconds for reason, waited in status["waits"].items()}
        self.figures = {name: value for name, value in figures.items() if name != "counts"}
        for name, count in figures.get("counts", {}).items():
            self.figures[f"{name}_per_second"] = count / seconds

    def as_json(self) -> dict[str, Any]:
        cpu, memory = 0.0, 0
        with contextlib.suppress(psutil.Error):
            self._process = self._process or psutil.Process(self.pid)
            cpu, memory = self._process.cpu_percent(), self._process.memory_info().rss
        return {
            "name": self.name,
            "role": self.role,
            "pid": self.pid,
            "state": self.state,
            "restarts": self.restarts,
            "running_since": self.running_since,
            "heartbeat_age_s": round(self.silent_s, 3),
            "cpu_percent": cpu,
            "rss_bytes": memory,
            "waits": self.waits,
            **self.figures,
        }


def bottleneck(workers: Iterable[WorkerHealth]) -> str:
    """`learner`, `inference` or `environment`; `none` while the learner is not at work."""
    workers = list(workers)
    learner = next((worker for worker in workers if worker.role == "learner"), None)
    if learner is None or learner.state != "running":
        return "none"
    collectors = [w.waits for w in workers if w.role == "collector" and w.state == "running"]
    if not collectors:
        return "environment"
    # A learner that hardly ever waits for rows is the limit, however busy the others are.
    if learner.waits.get("rows", 0.0) < 0.1:
        return "learner"
    served = statistics.fmean(waits.get("inference", 0.0) for waits in collectors)
    stepping = statistics.fmean(1 - sum(waits.values()) for waits in collectors)
    return "inference" if served > stepping else "environment"
