"""Turns the workers' records into `health.json`, `metrics.jsonl`, the console and the summary."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from slipring.health.console import Console, progress_line
from slipring.health.workers import WorkerHealth, bottleneck
from slipring.ipc.channels import Channels
from slipring.ipc.control import Record
from slipring.learner.progress import Progress
from slipring.runtime import checkpoints
from slipring.runtime.books import Books
from slipring.runtime.outcome import Outcome
from slipring.runtime.run_directory import FORMAT_VERSION, RunDirectory

INTERVAL_S = 1.0


class Monitor:
    def __init__(
        self, run_dir: RunDirectory, channels: Channels, total_steps: int, began: float
    ) -> None:
        self.run_dir, self._channels, self._total_steps = run_dir, channels, total_steps
        self._console = Console()
        self._supervisor = WorkerHealth(
            name="supervisor", role="supervisor", pid=os.getpid(), state="running"
        )
        self.workers: dict[str, WorkerHealth] = {}
        earlier = run_dir.last_metrics()
        self._progress = self._saved_progress()
        self.books = Books(channels.ingress, earlier, self._progress.rows_ingested)
        self._began: float = began - earlier.get("wall_seconds", 0.0)
        self._restarts: int = earlier.get("restarts", 0)
        self._episodes: Counter[str] = Counter()
        self._losses: dict[str, float] = {}
        self._span = {"seconds": 0.0, "steps": 0, "updates": 0}
        self._lag = 0
        self._disk_failing = False
        self._mark = (time.monotonic(), self.books.totals()["env_steps"], self._progress.updates)

    def _saved_progress(self) -> Progress:
        return next((c.progress for c in checkpoints.readable(self.run_dir.path)), Progress())

    def started(self, name: str, role: str, pid: int, epoch: int) -> None:
        restarts = self.workers[name].restarts if name in self.workers else 0
        self.workers[name] = WorkerHealth(
            name=name, role=role, pid=pid, epoch=epoch, restarts=restarts
        )

    def ended(self, name: str) -> None:
        if worker := self.workers.get(name):
            # No later record of this life counts.
            worker.state, worker.epoch = "ended", -1

    def restarting(self, names: Sequence[str], cause: str) -> None:
        self._restarts += 1
        for name in names:
            self.workers[name].restarts += 1
            self.workers[name].state = "restarting"
        self.notice(f"{cause}\nRestarting {names[0]}.")

    def notice(self, text: str) -> None:
        self._console.say(text)
        with contextlib.suppress(OSError), self.run_dir.log("supervisor").open("a") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def age(self, seconds: float) -> None:
        for worker in self.workers.values():
            worker.silent_s += seconds

    def receive(self, record: Record) -> None:
        worker, kind = self.workers[record["name"]], record["kind"]
        if kind == "episodes":
            self._episodes.update({k: record[k] for k in ("episodes", "return_sum", "length_sum")})
        elif kind == "notice":
            self.notice(record["text"])
        if record["epoch"] != worker.epoch:
            return
        worker.hear(record.get("state"))
        if kind == "failed":
            worker.failure = record
        elif kind == "restored":
            self._progress = Progress(**record["progress"])
            self.books.restore_learner(self._progress.rows_ingested, record["rows_released"])
        elif kind == "status":
            figures = dict(record["stats"])
            if worker.role == "learner":
                self._progress = Progress(**figures.pop("progress"))
                self._span = figures.pop("span")
                self._losses = figures.pop("losses") or self._losses
                self._lag = max(self._lag, figures["policy_lag"])
            worker.take_status(record, figures)

    def tick(self) -> None:
        if time.monotonic() - self._mark[0] >= INTERVAL_S:
            line, state = self._publish(), self.workers["learner"].state
            note = f"{line['bottleneck']}-bound" if state == "running" else state
            self._console.progress(progress_line(line, self._total_steps, note))

    def _totals(self) -> dict[str, Any]:
        return {
            **self.books.totals(),
            "rows_ingested": self._progress.rows_ingested,
            "updates": self._progress.updates,
            "restarts": self._restarts,
            "mean_return": self._progress.mean_return,
            "wall_seconds": round(time.monotonic() - self._began, 3),
        }

    def _publish(self) -> dict[str, Any]:
        totals, now = self._totals(), time.monotonic()
        then, steps, updates = self._mark
        self._mark = (now, totals["env_steps"], totals["updates"])
        figures = {
            **totals,
            "steps_per_second": (totals["env_steps"] - steps) / (now - then),
            "updates_per_second": max(0, totals["updates"] - updates) / (now - then),
            "policy_lag": self._lag,
            "bottleneck": bottleneck(self.workers.values()),
        }
        episodes = self._episodes["episodes"]
        line = {
            **figures,
            "episodes": episodes,
            "episode_return": self._episodes["return_sum"] / episodes if episodes else None,
            "episode_length": self._episodes["length_sum"] / episodes if episodes else None,
            **self._losses,
        }
        self._episodes.clear()
        self._losses, self._lag = {}, 0
        with self._surviving_disk_errors():
            self.run_dir.append_metrics(line)
            health = {"time": time.time(), **figures, "processes": self._processes()}
            self.run_dir.write("health.json", health)
        return line

    def _processes(self) -> list[dict[str, Any]]:
        found = {w.name: w.as_json() for w in (self._supervisor, *self.workers.values())}
        collectors = (entry for entry in found.values() if entry["role"] == "collector")
        for index, entry in enumerate(collectors):
            entry["requests_in_flight"] = self._channels.inference.in_flight(index)
            entry["ingress_slots_filled"] = self._channels.ingress[index].counts().slots_filled
        return list(found.values())

    @contextlib.contextmanager
    def _surviving_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._disk_failing:
                self.notice(f"reports cannot be written ({error}); training goes on")
            self._disk_failing = True
        else:
            self._disk_failing = False

    def finish(self, outcome: Outcome) -> dict[str, Any]:
        """Write the last reports, and return the summary."""
        learner = self.workers.get("learner")
        if learner is None or not learner.completed:
            self._progress = self._saved_progress()
            self.books.abandon_learner(self._progress.rows_ingested)
        self._supervisor.state = "ended"
        self._publish()
        seconds = self._span["seconds"]
        summary = {
            "format_version": FORMAT_VERSION,
            "status": outcome.status,
            **self._totals(),
            "steps_per_second": self._span["steps"] / seconds if seconds else 0.0,
            "updates_per_second": self._span["updates"] / seconds if seconds else 0.0,
            "run_dir": str(self.run_dir.path),
            "signal": outcome.signal,
            "error": outcome.error,
        }
        with self._surviving_disk_errors():
            self.run_dir.write("summary.json", summary, durable=True)
        if outcome.error:
            self.notice(outcome.error)
        line = progress_line(summary, self._total_steps, outcome.status)
        self.notice(f"{line}\nThe run is in {self.run_dir.path}")
        return summary
