"""A run's reports: `health.json`, the metrics, the console and the summary."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from slipring.configs import Config
from slipring.configs.stored import as_json
from slipring.health import loggers, trace
from slipring.health.bottleneck import bottleneck
from slipring.health.console import Console
from slipring.health.files import FORMAT_VERSION
from slipring.health.metrics import MetricsAccumulator, ProgressTrend
from slipring.health.prometheus import Prometheus
from slipring.health.text import progress_line
from slipring.ipc.channels import Channels
from slipring.ipc.records import Evaluation, Message, Notice
from slipring.runtime.env_parameters import EnvParameters
from slipring.runtime.outcome import Outcome
from slipring.runtime.run_state import RunState
from slipring.storage.run_directory import RunDirectory

INTERVAL_S = 1.0


class Reporter:
    """The writer of a run's reports, once a second and at its end."""

    def __init__(
        self,
        run_dir: RunDirectory,
        channels: Channels,
        config: Config,
        title: str,
        began: float,
        parameters: EnvParameters,
        *,
        on_line: Callable[[dict[str, Any]], None],
        live: bool,
    ) -> None:
        self._parameters, self._on_line = parameters, on_line
        self.run_dir, self._config, self._title = run_dir, config, title
        # A breakpoint in a serial run needs the terminal for itself.
        self._console = Console(live=live and config.training.mode != "serial")
        earlier = run_dir.last_metrics()
        self.state = RunState(run_dir, channels, earlier, began)
        self.registry, self._trend = self.state.registry, ProgressTrend()
        self._metrics = MetricsAccumulator(earlier, config.env.log_info or ())
        self._disk_failing, totals = False, self.state.totals()
        self._mark = (time.monotonic(), totals["env_steps"], totals["updates"])
        self._loggers = loggers.LoggerThreads(_loggers_of(config, run_dir))

    def log(self, name: str) -> Path:
        return self.run_dir.log(name)

    def notice(self, text: str) -> None:
        self._console.say(text := self.run_dir.in_words(text))
        with contextlib.suppress(OSError), self.log("supervisor").open("a") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def receive(self, message: Message) -> None:
        record = message.record
        if isinstance(record, Notice):
            self.notice(record.text)
        elif isinstance(record, Evaluation) and "eval_return" in self._metrics.latest:
            # Each has a line of its own.
            self._publish()
        self._metrics.add(record)
        self.state.receive(message)

    def tick(self) -> None:
        if time.monotonic() - self._mark[0] >= INTERVAL_S:
            health, state = self._publish(), self.registry.workers["learner"].state
            note = f"{health['bottleneck']}-bound" if state == "running" else state
            self._console.show(health, note)

    def _totals(self) -> dict[str, Any]:
        return self.state.totals() | self._metrics.standing()

    def _publish(self) -> dict[str, Any]:
        totals, now, processes = self._totals(), time.monotonic(), self.state.processes()
        then, steps, updates = self._mark
        self._mark = (now, totals["env_steps"], totals["updates"])
        figures = {
            **totals,
            "steps_per_second": (totals["env_steps"] - steps) / (now - then),
            "updates_per_second": max(0, totals["updates"] - updates) / (now - then),
            "policy_lag": self._metrics.policy_lag,
            "bottleneck": bottleneck(processes),
        }
        line = self._metrics.take() | self._parameters.metrics() | figures
        algo, total = self._config.algo, self._config.training.total_steps
        if figures["bottleneck"] == "none":
            self._trend.excuse()
        self._trend.add(now, self.state.progress.steps, totals["updates"], totals["mean_return"])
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
        self._on_line({"format_version": FORMAT_VERSION, **line})
        self._tell_faults()
        self._tell_missing(at_end=False)
        return health

    def _tell_missing(self, *, at_end: bool) -> None:
        for key in self._metrics.take_missing(at_end=at_end):
            self.notice(f"env.log_info names {key!r}, but no step's info has had a number there.")

    def _tell_faults(self) -> None:
        while self._loggers.faults:
            self.notice(self._loggers.faults.pop(0))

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
        self.state.end()
        self._publish()
        summary = {
            "format_version": FORMAT_VERSION,
            "status": outcome.status,
            **self._totals(),
            **self._metrics.evaluated,
            **self.state.rates,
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
        wanted["Prometheus"] = partial(Prometheus, training.prometheus_host, port)
    return wanted
