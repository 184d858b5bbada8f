"""Where metrics go beside `metrics.jsonl`. No logger can hold up or end a run."""

import contextlib
import hashlib
import queue
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from slipring.health.files import step_key

Line = Mapping[str, Any]

# Lines that wait for a slow logger; more are dropped.
BACKLOG = 3600
CLOSING_S = 10.0
# How the names in each of TensorBoard's groups start. The rest are the algorithm's.
_GROUPS = {
    "rollout": ("mean_return", "mean_reward", "success_rate", "episode"),
    "speed": ("steps_per_second", "updates_per_second", "policy_lag"),
    "totals": ("env_steps", "updates", "rows_", "restarts", "wall_seconds"),
}


class MetricLogger(Protocol):
    """A destination for lines of metrics, such as TensorBoard."""

    def write(self, line: Line, processes: list[dict[str, Any]]) -> None: ...
    def close(self) -> None: ...


def numbers(line: Line) -> dict[str, float]:
    """The entries of a line that are numbers."""
    return {name: value for name, value in line.items() if isinstance(value, int | float)}


def tag_of(name: str) -> str:
    """A metric's TensorBoard tag, whose first part is the group that it is shown in."""
    if name.startswith("eval_") and "/" not in name:
        return name.replace("_", "/", 1)
    group = next((group for group, starts in _GROUPS.items() if name.startswith(starts)), "train")
    return name if "/" in name else f"{group}/{name}"


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str(folder))

    def write(self, line: Line, processes: list[dict[str, Any]]) -> None:
        for name, value in numbers(line).items():
            self._writer.add_scalar(tag_of(name), value, line[step_key(name)])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, project: str, run_dir: Path, config: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=project,
            name=run_dir.name,
            # The same folder continues the same run.
            id=hashlib.sha256(f"{run_dir} {run_dir.stat().st_ino}".encode()).hexdigest()[:16],
            resume="allow",
            reinit="create_new",
            dir=run_dir,
            config=config,
            settings=wandb.Settings(console="off", silent=True),
        )
        self._run.define_metric("*", step_metric="env_steps")
        self._run.define_metric("eval_*", step_metric=step_key("eval_"))

    def write(self, line: Line, processes: list[dict[str, Any]]) -> None:
        self._run.log(numbers(line))

    def close(self) -> None:
        self._run.finish()


class LoggerThreads:
    """A run's metric loggers, each opened and fed on a thread of its own."""

    def __init__(self, openers: Mapping[str, Callable[[], MetricLogger]]) -> None:
        # Faults to tell the user of, each logger's first.
        self.faults: list[str] = []
        self._feeds: list[tuple[queue.SimpleQueue[Any], threading.Thread]] = []
        for name, opener in openers.items():
            lines: queue.SimpleQueue[Any] = queue.SimpleQueue()
            thread = threading.Thread(target=self._feed, args=(name, opener, lines), daemon=True)
            thread.start()
            self._feeds.append((lines, thread))

    def write(self, line: Line, processes: list[dict[str, Any]]) -> None:
        for lines, _ in self._feeds:
            if lines.qsize() < BACKLOG:
                lines.put((line, processes))

    def close(self) -> None:
        deadline = time.monotonic() + CLOSING_S
        for lines, _ in self._feeds:
            lines.put(None)
        for _, thread in self._feeds:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _feed(
        self, name: str, opener: Callable[[], MetricLogger], lines: queue.SimpleQueue[Any]
    ) -> None:
        logger, told = None, False
        # Opened at the first line, so that its imports do not slow the workers' start.
        while (item := lines.get()) is not None:
            try:
                logger = logger or opener()
                logger.write(*item)
            except Exception as error:
                if not told:
                    self.faults.append(f"{name} failed ({error!r}); training goes on")
                told = True
                if logger is None:
                    return
        with contextlib.suppress(Exception):
            if logger:
                logger.close()
