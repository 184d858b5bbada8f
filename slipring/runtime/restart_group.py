"""Processes that live and are replaced together, and how their faults are recognised."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from slipring.health.registry import WorkerRegistry
from slipring.health.workers import WorkerHealth
from slipring.ipc.linux import Descriptor
from slipring.ipc.process_tree import ProcessTree
from slipring.ipc.records import Message
from slipring.runtime.process import Process
from slipring.runtime.restarts import STOPPED_S, RestartPolicy
from slipring.runtime.worker import HEARTBEAT_S, Job

# Between two looks at the processes.
PASS_S = 0.05
# How long a last record may trail its sender's exit.
LAST_RECORD_S = 0.5
# A collector that has been silent for so long is named, and others may take its share of steps.
SILENT_S, SILENT_AT_START_S = 4.0, 60.0
_SLOW = "If it was only slow, raise training.hang_timeout_s."

# For a given epoch, the jobs of each process, the one for its main thread first.
JobsOf = Callable[[int], list[list[Job]]]


class Listener(Protocol):
    """Where a machine's records and notices go."""

    @property
    def registry(self) -> WorkerRegistry: ...

    def receive(self, message: Message) -> None: ...

    def notice(self, text: str) -> None: ...

    def log(self, name: str) -> Path | None:
        """Where a process's output goes. None leaves it with this process's."""


class Fault(NamedTuple):
    """Why a group was stopped. It is `fatal` if a restart would not cure it."""

    message: str
    fatal: bool = False


@dataclass(kw_only=True)
class RunningProcess:
    """One process of a group."""

    process: Process
    # Its workers, the main one first.
    workers: Sequence[WorkerHealth]
    # What all that it starts is known by.
    mark: int
    stopped_s: float = 0.0
    exited_s: float = 0.0


class RestartGroup:
    """Processes that are replaced together: a single one, or all of several learners."""

    def __init__(
        self,
        jobs: JobsOf,
        policy: RestartPolicy,
        listener: Listener,
        tree: ProcessTree,
        on_stop: Callable[[], None],
    ) -> None:
        self._jobs, self._policy, self._tree, self._on_stop = jobs, policy, tree, on_stop
        self._listener, self._registry = listener, listener.registry
        self._names = [job.name for hosted in jobs(0) for job in hosted]
        self.running: list[RunningProcess] = []
        self._epoch, self.start_at = -1, 0.0
        # The longest silence that has been named.
        self._named_s = 0.0

    @property
    def alive(self) -> bool:
        return bool(self.running)

    @property
    def state(self) -> str:
        return self.running[0].workers[0].state if self.running else "ended"

    @property
    def silent(self) -> bool:
        return self.alive and self.running[0].workers[0].late

    def is_overdue(self, waited_s: float, least_s: float) -> bool:
        return self.silent and waited_s > max(
            least_s, 2 * self.running[0].workers[0].slowest_step_s
        )

    def start(self, address: Descriptor) -> None:
        """Start its next life, whose records go to `address`."""
        self._epoch += 1
        for jobs in self._jobs(self._epoch):
            process = Process(jobs, address, self._epoch, self._listener.log(jobs[0].name))
            mark = self._tree.adopt(process.pid)
            for job in jobs:
                self._registry.started(job.name, job.role, process.pid, self._epoch)
            workers = [self._registry.workers[job.name] for job in jobs]
            self.running.append(RunningProcess(process=process, workers=workers, mark=mark))

    def stop(self) -> None:
        """Kill whatever is left of it."""
        if self.running:
            while self.running:
                member = self.running.pop()
                member.process.end()
                self._tree.end(member.mark)
            for name in self._names:
                self._registry.ended(name)
            self._on_stop()

    def inspect(self, elapsed: float) -> Fault | None:
        """Stop it if it has ended or failed, `elapsed` seconds after the last look."""
        # One that was killed comes first: the errors of the other learners are only the result.
        for member in sorted(self.running, key=lambda m: (m.process.exit_code or 0) >= 0):
            if fault := self._fault(member, elapsed):
                self.stop()
                return fault._replace(message=f"{member.workers[0].name} {fault.message}".rstrip())
        if all(
            member.process.exit_code is not None and member.workers[0].state == "ended"
            for member in self.running
        ):
            self.stop()
        return None

    def restart(self, fault: Fault) -> str | None:
        """Arrange its next life, or return why it gets none."""
        policy, name, now = self._policy, self._names[0], time.monotonic()
        if fault.fatal:
            return fault.message
        if (delay := policy.failed(fault.message, now)) is None:
            limit = f"training.max_restarts={policy.max_restarts}"
            return f"{name} failed beyond {limit}. At first, {policy.first_cause}"
        self._registry.restarting(self._names)
        self._listener.notice(f"{fault.message}\nRestarting {name}.")
        self.start_at = now + delay
        return None

    def _fault(self, member: RunningProcess, elapsed: float) -> Fault | None:
        worker, process = member.workers[0], member.process
        if failure := next((each.failure for each in member.workers if each.failure), None):
            return Fault(f"raised an error:\n{failure.traceback}", failure.fatal)
        if (code := process.exit_code) is not None:
            member.exited_s += elapsed
            if worker.state == "ended":
                return None
            if code < 0:
                return Fault(f"was killed by {signal.strsignal(-code)} (signal {-code})")
            return Fault(f"exited with code {code}") if member.exited_s > LAST_RECORD_S else None
        stopped = worker.silent_s > HEARTBEAT_S + PASS_S and process.is_stopped()
        member.stopped_s = member.stopped_s + elapsed if stopped else 0.0
        if member.stopped_s > STOPPED_S:
            return Fault("was stopped by a signal")
        # A follower waits for its leader in silence, and one that hangs silences the leader.
        return None if stopped or member is not self.running[0] else self._hang(member.workers)

    def _hang(self, workers: Sequence[WorkerHealth]) -> Fault | None:
        (main, *threads), now = workers, time.monotonic()
        if main.role in ("collector", "evaluator"):
            self._name_silence(main)
        # Threads share the GIL and the GPU, so one's slow step holds up the others.
        slowest = max(worker.slowest_step_s for worker in workers)
        for worker in [main, *(thread for thread in threads if thread.state != "ended")]:
            role = worker.role if worker is main else "thread"
            if worker.silent_s > self._policy.patience(role, worker.state, slowest, now):
                self._policy.hung(now, worker.silent_s)
                for member in self.running:
                    member.process.dump_stacks()
                who = "" if worker is main else f"has a thread, {worker.name}, that "
                return Fault(f"{who}hung for {worker.silent_s:.1f} s; its log shows where. {_SLOW}")
        return None

    def _name_silence(self, worker: WorkerHealth) -> None:
        """A silence like an earlier one, such as each reset's, is not named again."""
        limit = SILENT_AT_START_S if worker.state == "starting" else SILENT_S
        worker.late = worker.silent_s > limit
        if worker.late and worker.silent_s > 2 * max(self._named_s, worker.slowest_step_s):
            self._named_s = worker.silent_s * 4
            self._listener.notice(
                f"{worker.name} has been silent for {worker.silent_s:.0f} s, in its environments' "
                "code. The others go on."
            )
