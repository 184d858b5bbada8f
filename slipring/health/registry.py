"""The workers of one machine, as their records describe them."""

from collections.abc import Sequence
from typing import Any

from slipring.health.workers import WorkerHealth
from slipring.ipc.records import Failure, Heartbeat, Message, StateChange


class WorkerRegistry:
    """The health of each worker of a machine, by name."""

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

    def hear(self, message: Message) -> bool:
        """Take in a record. False if it is from a life that has ended."""
        worker, record = self.workers[message.name], message.record
        if message.epoch != worker.epoch:
            return False
        worker.hear(record.state if isinstance(record, Heartbeat | StateChange) else None)
        if isinstance(record, Failure):
            worker.failure = record
        elif isinstance(record, Heartbeat):
            worker.take_heartbeat(record)
        return True

    def as_json(self) -> list[dict[str, Any]]:
        return [worker.as_json() for worker in self.workers.values()]
