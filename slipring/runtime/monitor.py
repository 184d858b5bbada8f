"""Turns the workers' records into `health.json`, the metrics, the console and the summary."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from slipring.configs import Config
from slipring.configs.stored import as_json
from slipring.data.progress import Progress
from slipring.health import loggers, trace
from slipring.health.bottleneck import bottleneck
from slipring.health.console import Console, progress_line
from slipring.health.files import FORMAT_VERSION
from slipring.health.metrics import MetricsAccumulator, ProgressTrend
from slipring.health.registry import WorkerRegistry
from slipring.health.workers import WorkerHealth
from slipring.ipc.channels import Channels
from slipring.ipc.control import Record
from slipring.runtime.outcome import Outcome
from slipring.runtime.step_ledger import StepLedger
from slipring.storage import checkpoints
from slipring.storage.run_directory import RunDirectory

INTERVAL_S = 1.0


class Monitor:
    def __init__(
        self, run_dir: RunDirectory, channels: Channels, config: Config, title: str, began: float
    ) -> None:
        self.run_dir, self._channels, self._config, self._title = run_dir, channels, config, title
        # A breakpoint in a serial run needs the terminal for itself.
        self._console = Console(live=config.training.mode != "serial")
        self._supervisor = WorkerHealth(
            name="supervisor", role="supervisor", pid=os.getpid(), state="running"
        )
        self.registry, self._trend = WorkerRegistry(), ProgressTrend()
        # The processes of each node of a cluster, as it last reported them.
        self._nodes: dict[int, list[dict[str, Any]]] = {}
        earlier = run_dir.last_metrics()
        self._metrics = MetricsAccumulator(earlier, config.env.log_info or ())
        self._progress = self._saved_progress()
        self.ledger = StepLedger(channels.ingress, earlier, self._progress.rows_ingested)
        self._began: float = began - earlier.get("wall_seconds", 0.0)
        self.registry.restarts = earlier.get("restarts", 0)
        self._span = {"seconds": 0.0, "steps": 0, "updates": 0}
        self._lag = 0
        self._disk_failing = False
        self._mark = (time.monotonic(), self.ledger.totals()["env_steps"], self._progress.updates)
        self._loggers = loggers.LoggerThreads(_loggers_of(config, run_dir))

    def _saved_progress(self) -> Progress:
        return next((c.progress for c in checkpoints.readable(self.run_dir.path)), Progress())

    def log(self, name: str) -> Path:
        return self.run_dir.log(name)

    def notice(self, text: str) -> None:
        self._console.say(text := self.run_dir.in_words(text))
        with contextlib.suppress(OSError), self.log("supervisor").open("a") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def receive(self, record: Record) -> None:
        kind = record["kind"]
        if kind == "evaluation" and "eval_return" in self._metrics.latest:
            # Each has a line of its own.
            self._publish()
        self._metrics.add(record)
        if kind == "notice":
            self.notice(record["text"])
        if not self.registry.hear(record):
            return
        if kind == "restored":
            self._progress = Progress(**record["progress"])
            self.ledger.restore_learner(self._progress.rows_ingested, record["rows_released"])
        elif kind == "node":
            self._nodes[record["index"]] = record["processes"]
            self.registry.restarts += record["restarts"]
            if record["restarts"]:
                self.ledger.close_collector(record["index"])
        elif kind == "status" and record["name"] == "learner":
            figures = record["stats"]
            self._progress, self._span = Progress(**figures["progress"]), figures["span"]
            self._metrics.latest |= figures["losses"]
            self._lag = max(self._lag, figures["policy_lag"])

    def tick(self) -> None:
        if time.monotonic() - self._mark[0] >= INTERVAL_S:
            health, state = self._publish(), self.registry.workers["learner"].state
            note = f"{health['bottleneck']}-bound" if state == "running" else state
            self._console.show(health, note)

    def _totals(self) -> dict[str, Any]:
        return {
            **self.ledger.totals(),
            "rows_ingested": self._progress.rows_ingested,
            "updates": self._progress.updates,
            "updates_skipped": self._progress.updates_skipped,
            "restarts": self.registry.restarts,
            "mean_return": self._progress.mean_return,
            "success_rate": self._progress.success_rate,
            **self._metrics.standing(),
            "wall_seconds": round(time.monotonic() - self._began, 3),
        }

    def _publish(self) -> dict[str, Any]:
        totals, now, processes = self._totals(), time.monotonic(), self._processes()
        then, steps, updates = self._mark
        self._mark = (now, totals["env_steps"], totals["updates"])
        figures = {
            **totals,
            "steps_per_second": (totals["env_steps"] - steps) / (now - then),
            "updates_per_second": max(0, totals["updates"] - updates) / (now - then),
            "policy_lag": self._lag,
            "bottleneck": bottleneck(processes),
        }
        line = self._metrics.take() | figures
        self._lag = 0
        algo, total = self._config.algo, self._config.training.total_steps
        if figures["bottleneck"] == "none":
            self._trend.excuse()
        self._trend.add(now, self._progress.steps, totals["updates"], totals["mean_return"])
        health = {
            "time": time.time(),
            "title": self._title,
            "total_steps": total,
            "updates_per_step": algo.updates_per_step,
            **self._metrics.evaluated,
            **figures,
            "processes": processes,
            **self._trend.figures(total, algo.num_envs),
        }
        with self._surviving_disk_errors():
            if self.run_dir.repair():
                self.notice("The run's folder was deleted. The next checkpoint saves all again.")
            self.run_dir.append_metrics(line)
            self.run_dir.write("health.json", health)
        self._loggers.write(line, processes)
        self._tell_faults()
        self._tell_missing(at_end=False)
        return health

    def _tell_missing(self, *, at_end: bool) -> None:
        for key in self._metrics.take_missing(at_end=at_end):
            self.notice(f"env.log_info names {key!r}, but no step's info has had a number there.")

    def _tell_faults(self) -> None:
        while self._loggers.faults:
            self.notice(self._loggers.faults.pop(0))

    def _processes(self) -> list[dict[str, Any]]:
        found = self._channels.with_fill([self._supervisor.as_json(), *self.registry.as_json()])
        return found + [entry for _, entries in sorted(self._nodes.items()) for entry in entries]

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
        self._console.close()
        learner = self.registry.workers.get("learner")
        if learner is None or not learner.completed:
            self._progress = self._saved_progress()
            self.ledger.abandon_learner(self._progress.rows_ingested)
        self._supervisor.state = "ended"
        for entries in self._nodes.values():
            entries[:] = [entry | {"state": "ended"} for entry in entries]
        self._publish()
        seconds = self._span["seconds"]
        summary = {
            "format_version": FORMAT_VERSION,
            "status": outcome.status,
            **self._totals(),
            **self._metrics.evaluated,
            "steps_per_second": self._span["steps"] / seconds if seconds else 0.0,
            "updates_per_second": self._span["updates"] / seconds if seconds else 0.0,
            "run_dir": str(self.run_dir.name),
            "signal": outcome.signal,
            "error": outcome.error and self.run_dir.in_words(outcome.error),
        }
        with self._surviving_disk_errors():
            self.run_dir.write("summary.json", summary, durable=True)
            trace.merge(self.log("supervisor").parent, self.run_dir.path / "trace.json")
        self._loggers.close()
        self._tell_faults()
        self._tell_missing(at_end=summary["env_steps"] > 0)
        if outcome.error:
            self.notice(outcome.error)
        line = progress_line(summary, self._config.training.total_steps, outcome.status)
        self.notice(f"{line}\nThe run is in {self.run_dir.name}")
        return summary


def _loggers_of(
    config: Config, run_dir: RunDirectory
) -> dict[str, Callable[[], loggers.MetricLogger]]:
    training, wanted = config.training, dict[str, Callable[[], loggers.MetricLogger]]()
    if training.tensorboard:
        wanted["TensorBoard"] = partial(loggers.TensorBoard, run_dir.path / "tensorboard")
    if project := training.wandb_project:
        wanted["Weights & Biases"] = partial(
            loggers.WeightsAndBiases, project, run_dir.name, as_json(config)
        )
    if port := training.prometheus_port:
        wanted["Prometheus"] = partial(loggers.Prometheus, training.prometheus_host, port)
    return wanted
