"""What the launcher knows of its run, from the workers' records."""

import os
import time
from typing import Any

from slipring.data.progress import Progress
from slipring.health.registry import WorkerRegistry
from slipring.health.workers import WorkerHealth
from slipring.ipc.channels import Channels
from slipring.ipc.records import Message, NodeHealth, Restored, Training
from slipring.runtime.step_ledger import StepLedger
from slipring.storage import checkpoints
from slipring.storage.run_directory import RunDirectory


class RunState:
    """A run's totals over all its launches, and the health of this launch's processes."""

    def __init__(
        self, run_dir: RunDirectory, channels: Channels, earlier: dict[str, Any], began: float
    ) -> None:
        """`earlier` is an earlier launch's last line of metrics; `began` is when this one did."""
        self._run_dir, self._channels = run_dir, channels
        self._supervisor = WorkerHealth(
            name="supervisor", role="supervisor", pid=os.getpid(), state="running"
        )
        self.registry = WorkerRegistry()
        self.registry.restarts = earlier.get("restarts", 0)
        # The processes of each node of a cluster, as it last reported them.
        self._nodes: dict[int, list[dict[str, Any]]] = {}
        self.progress = self._saved_progress()
        self.ledger = StepLedger(channels.ingress, earlier, self.progress.rows_ingested)
        self._began: float = began - earlier.get("wall_seconds", 0.0)
        # From the last learner's first update to its latest.
        self.rates = {"steps_per_second": 0.0, "updates_per_second": 0.0}

    def _saved_progress(self) -> Progress:
        return next((c.progress for c in checkpoints.readable(self._run_dir.path)), Progress())

    def receive(self, message: Message) -> None:
        if not self.registry.hear(message):
            return
        match record := message.record:
            case Restored():
                self.progress = record.progress
                self.ledger.restore_learner(record.progress.rows_ingested, record.rows_released)
            case Training():
                self.progress = record.progress
                self.rates = {name: getattr(record, name) for name in self.rates}
            case NodeHealth():
                self._nodes[record.index] = record.processes
                self.registry.restarts += record.restarts
                if record.restarts:
                    self.ledger.close_collector(record.index)

    def totals(self) -> dict[str, Any]:
        return {
            **self.ledger.totals(),
            "rows_ingested": self.progress.rows_ingested,
            "rows_relabelled": self.progress.rows_relabelled,
            "updates": self.progress.updates,
            "updates_skipped": self.progress.updates_skipped,
            "restarts": self.registry.restarts,
            "mean_return": self.progress.mean_return,
            "success_rate": self.progress.success_rate,
            "wall_seconds": round(time.monotonic() - self._began, 3),
        }

    def processes(self) -> list[dict[str, Any]]:
        found = self._channels.with_fill([self._supervisor.as_json(), *self.registry.as_json()])
        return found + [entry for _, entries in sorted(self._nodes.items()) for entry in entries]

    def end(self) -> None:
        """Every worker has ended. What the learner did not save is lost."""
        learner = self.registry.workers.get("learner")
        if learner is None or not learner.completed:
            self.progress = self._saved_progress()
            self.ledger.abandon_learner(self.progress.rows_ingested)
        self._supervisor.state = "ended"
        for entries in self._nodes.values():
            entries[:] = [entry | {"state": "ended"} for entry in entries]
