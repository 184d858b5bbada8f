"""What collectors, the server and the learner have in common, and the loop that drives one."""

import pickle
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from slipring.health.trace import Spans
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels
from slipring.ipc.linux import Doorbell
from slipring.ipc.records import Failure, Heartbeat, Report, StateChange

HEARTBEAT_S = 0.5


class Worker(Protocol):
    """A collector, server, learner, evaluator or relay, as the loop that drives it sees it."""

    @property
    def state(self) -> str: ...
    @property
    def waiting_on(self) -> str: ...
    @property
    def doing(self) -> str:
        """What the last `step` did, for the trace."""

    @property
    def finished(self) -> bool: ...

    def step(self) -> bool:
        """Do a little work without waiting for a peer. False if there was none to do."""

    def stats(self) -> dict[str, Any]:
        """Figures for the health report. Those under `counts` are since the last call."""

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Builder:
    """A worker's constructor and its arguments, which can be sent to another process.

    `spec` travels by cloudpickle, so that an environment or an algorithm defined in a script goes
    by value. It also leaves two threads of one process with no object in common.
    """

    worker: Callable[..., Worker]
    spec: Any
    life: Assignment
    channels: Channels

    def __call__(self, report: Report) -> Worker:
        return self.worker(self.spec, self.life, self.channels, report)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.worker, cloudpickle.dumps(self.spec), self.life, self.channels)


def _rebuild(
    worker: Callable[..., Worker], spec: bytes, life: Assignment, channels: Channels
) -> Builder:
    return Builder(worker, pickle.loads(spec), life, channels)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A worker that is yet to be built, in a form that can be sent to another process."""

    name: str
    role: str
    build: Callable[[Report], Worker]
    bell: Doorbell
    threads: int
    # Errors that a restart would not cure.
    fatal: tuple[type[BaseException], ...] = ()
    # Where its spans go, if the run is traced.
    trace: Path | None = None

    def report_failure(self, report: Report, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        report(Failure(traceback=trace[-20_000:], fatal=isinstance(error, self.fatal)))


class WorkerLoop:
    """The loop around one worker, which steps it and sends its heartbeats."""

    def __init__(self, job: Job, report: Report) -> None:
        """Builds the worker."""
        began = time.monotonic()
        self.worker, self._report = job.build(report), report
        self._spans = Spans(job.trace, job.name) if job.trace else None
        if self._spans:
            self._spans.add("start", began, time.monotonic())
        self._waits: Counter[str] = Counter()
        self._slowest = 0.0

    def start(self) -> None:
        """The first heartbeat. From here on, silence is taken for a hang."""
        self._since = time.monotonic()
        self._beat()

    def step(self) -> bool:
        began = time.monotonic()
        busy = self.worker.step()
        now = time.monotonic()
        self._slowest = max(self._slowest, now - began)
        if self._spans and busy:
            self._spans.add(self.worker.doing, began, now)
        if now - self._since >= HEARTBEAT_S or self.worker.state != self._state:
            self._beat()
        return busy

    def sleep(self, bell: Doorbell) -> None:
        began = time.monotonic()
        bell.wait(max(0.0, self._since + HEARTBEAT_S - began))
        now = time.monotonic()
        self._waits[self.worker.waiting_on] += now - began  # type: ignore[assignment]
        if self._spans:
            self._spans.add(f"wait for {self.worker.waiting_on}", began, now)

    def close(self) -> None:
        self._beat()
        self._report(StateChange("closing"))
        self.worker.close()
        self._report(StateChange("ended"))

    def _beat(self) -> None:
        now, self._state = time.monotonic(), self.worker.state
        beat = Heartbeat(
            state=self._state,
            seconds=now - self._since,
            waits=dict(self._waits),
            slowest_step_s=self._slowest,
            stats=self.worker.stats(),
        )
        self._report(beat)
        self._since = now
        self._waits.clear()
        if self._spans:
            self._spans.flush()


def drive(loop: WorkerLoop, bell: Doorbell) -> None:
    """Run a worker to its end, asleep whenever it has nothing to do."""
    loop.start()
    while not loop.worker.finished:
        if not loop.step() and not loop.worker.finished:
            loop.sleep(bell)
    loop.close()
