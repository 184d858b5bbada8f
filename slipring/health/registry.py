"""The workers of one machine, as their records describe them."""

from collections.abc import Sequence
from typing import Any

from slipring.health.workers import WorkerHealth
from slipring.ipc.control import Record


class WorkerRegistry:
    def __init__(self) -> None:
        self.workers: dict[str, WorkerHealth] = {}
        self.restarts = 0

    def started(self, name: str, role: str, pid: int, epoch: int) -> None:
        restarts = self.workers[name].restarts if name in self.workers else 0
        self.workers[name] = WorkerHealth(
            name=name, role=role, pid=pid, epoch=epoch, restarts=restarts
        )

    def ended(self, name: str) -> None:
        if worker := self.workers.get(name):
            # No later record of this life counts.
            worker.state, worker.epoch = "ended", -1

    def restarting(self, names: Sequence[str]) -> None:
        self.restarts += 1
        for name in names:
            self.workers[name].restarts += 1
            self.workers[name].state = "restarting"

    def age(self, seconds: float) -> None:
        for worker in self.workers.values():
            worker.silent_s += seconds

    def hear(self, record: Record) -> bool:
        """Take in a record. False if it is from a life that has ended."""
        worker = self.workers[record["name"]]
        if record["epoch"] != worker.epoch:
            return False
        worker.hear(record.get("state"))
        if record["kind"] == "failed":
            worker.failure = record
        elif record["kind"] == "status":
            worker.take_status(record)
        return True

    def as_json(self) -> list[dict[str, Any]]:
        return [worker.as_json() for worker in self.workers.values()]
