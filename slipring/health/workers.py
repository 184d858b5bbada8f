"""What is known of each process."""

import contextlib
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from slipring.ipc.records import Failure, Heartbeat

HOST = socket.gethostname()


@dataclass(kw_only=True)
class WorkerHealth:
    """What is known of one life of a worker."""

    name: str
    role: str
    pid: int
    epoch: int = 0
    state: str = "starting"
    restarts: int = 0
    # When this life began to work, in Unix time.
    running_since: float | None = None
    silent_s: float = 0.0
    # Whether its silence has been long enough to show.
    late: bool = False
    slowest_step_s: float = 0.0
    # The share of the last interval spent asleep, by what was waited for.
    waits: dict[str, float] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None
    # Whether it got to the end of its work.
    completed: bool = False
    _process: psutil.Process | None = None

    def hear(self, state: str | None) -> None:
        self.silent_s, self.state = 0.0, state or self.state
        self.late = False
        self.completed |= state == "closing"
        if state == "running":
            self.running_since = self.running_since or time.time()

    def take_heartbeat(self, beat: Heartbeat) -> None:
        seconds, figures = max(beat.seconds, 1e-9), beat.stats
        self.slowest_step_s = beat.slowest_step_s
        self.waits = {reason: waited / seconds for reason, waited in beat.waits.items()}
        self.figures = {k: value for k, value in figures.items() if not isinstance(value, dict)}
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
            "node": HOST,
            "pid": self.pid,
            "state": "silent" if self.late and self.state == "running" else self.state,
            "restarts": self.restarts,
            "running_since": self.running_since,
            "heartbeat_age_s": round(self.silent_s, 3),
            "cpu_percent": cpu,
            "rss_bytes": memory,
            "waits": self.waits,
            **self.figures,
        }
