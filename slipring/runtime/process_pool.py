"""The processes of one machine: started, watched, and replaced when they fail."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Protocol

from slipring.configs import TrainingConfig
from slipring.health.registry import WorkerRegistry
from slipring.health.workers import WorkerHealth
from slipring.ipc.control import Inbox, Record
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime.process import Process
from slipring.runtime.restarts import STOPPED_S, RestartPolicy
from slipring.runtime.worker import HEARTBEAT_S, Job

PASS_S = 0.05
# How long a last record may trail its sender's exit.
LAST_WORDS_S = 0.5

# A collector that has been silent for so long is named, and others may take its share of steps.
SILENT_S, SILENT_AT_START_S = 4.0, 60.0
_SLOW = "If it was only slow, raise training.hang_timeout_s."


class Listener(Protocol):
    registry: WorkerRegistry

    def receive(self, record: Record) -> None: ...
    def notice(self, text: str) -> None: ...
    def log(self, name: str) -> Path | None:
        """Where a process's output goes. None leaves it with this process's."""


@dataclass(kw_only=True)
class RunningProcess:
    process: Process
    # Its workers, the main one first.
    names: list[str]
    # What all that it starts is known by.
    mark: int
    stopped_s: float = 0.0
    exited_s: float = 0.0


@dataclass(kw_only=True, eq=False)
class RestartGroup:
    """Processes that live and are replaced together: one, but for a team of learners."""

    # Each process's jobs, for a given epoch.
    jobs: Callable[[int], list[list[Job]]]
    policy: RestartPolicy
    # Called when its processes are gone.
    on_stop: Callable[[], None]
    names: list[str]
    lives: list[RunningProcess] = field(default_factory=list)
    epoch: int = -1
    start_at: float = 0.0
    # The longest silence that has been named.
    named_s: float = 0.0


@dataclass(frozen=True)
class Failure:
    group: RestartGroup
    message: str
    fatal: bool = False


class ProcessPool:
    def __init__(self, training: TrainingConfig, listener: Listener, tree: ProcessTree) -> None:
        self._tree = tree
        self._training, self._listener, self._registry = training, listener, listener.registry
        self._inbox, self._before = Inbox(), time.monotonic()
        self.groups: list[RestartGroup] = []
        # How much time the last pass counted.
        self.elapsed = 0.0

    def add(
        self, jobs: Callable[[int], list[list[Job]]], on_stop: Callable[[], None] = lambda: None
    ) -> RestartGroup:
        policy = RestartPolicy(
            max_restarts=self._training.max_restarts, hang_timeout_s=self._training.hang_timeout_s
        )
        names = [job.name for hosted in jobs(0) for job in hosted]
        self.groups.append(RestartGroup(jobs=jobs, policy=policy, on_stop=on_stop, names=names))
        return self.groups[-1]

    def state(self, group: RestartGroup) -> str:
        return self._registry.workers[group.names[0]].state if group.lives else "ended"

    def slowest_step_s(self, group: RestartGroup) -> float:
        return self._registry.workers[group.names[0]].slowest_step_s

    def is_silent(self, group: RestartGroup) -> bool:
        return bool(group.lives) and self._registry.workers[group.names[0]].late

    def _name_silence(self, group: RestartGroup, worker: WorkerHealth) -> None:
        """A silence like an earlier one, such as each reset's, is not named again."""
        limit = SILENT_AT_START_S if worker.state == "starting" else SILENT_S
        worker.late = worker.silent_s > limit
        if worker.late and worker.silent_s > 2 * max(group.named_s, worker.slowest_step_s):
            group.named_s = worker.silent_s * 4
            self._listener.notice(
                f"{worker.name} has been silent for {worker.silent_s:.0f} s, in its environments' "
                "code. The others go on."
            )

    def start_missing(self) -> None:
        for group in self.groups:
            if not group.lives and time.monotonic() >= group.start_at:
                group.epoch += 1
                for jobs in group.jobs(group.epoch):
                    log = self._listener.log(jobs[0].name)
                    process = Process(jobs, self._inbox.address, group.epoch, log)
                    mark, names = self._tree.adopt(process.pid), [job.name for job in jobs]
                    group.lives.append(RunningProcess(process=process, names=names, mark=mark))
                    for job in jobs:
                        self._registry.started(job.name, job.role, process.pid, group.epoch)

    def watch(self, seconds: float = PASS_S) -> list[Failure]:
        """Wait up to `seconds` for an exit, hear all records, and vacate what ended or failed."""
        live = [life.process for group in self.groups for life in group.lives]
        wait([process.sentinel for process in live if process.exit_code is None], seconds)
        # Time in which this process itself did not run says nothing about others.
        now = time.monotonic()
        self.elapsed, self._before = min(now - self._before, 5 * PASS_S), now
        self._registry.age(self.elapsed)
        for record in self._inbox.receive():
            self._listener.receive(record)
        return [failure for group in self.groups if (failure := self._inspect(group))]

    def _inspect(self, group: RestartGroup) -> Failure | None:
        # One that was killed comes first: the errors of its team are only the result.
        for life in sorted(group.lives, key=lambda life: (life.process.exit_code or 0) >= 0):
            if found := self._fault(group, life):
                self.stop(group)
                return Failure(group, f"{life.names[0]} {found[0]}".rstrip(), found[1])
        ended = (
            life.process.exit_code is not None and self._workers(life)[0].state == "ended"
            for life in group.lives
        )
        if all(ended):
            self.stop(group)
        return None

    def _workers(self, life: RunningProcess) -> Sequence[WorkerHealth]:
        return [self._registry.workers[name] for name in life.names]

    def _fault(self, group: RestartGroup, life: RunningProcess) -> tuple[str, bool] | None:
        """What is wrong with a process, and whether a restart would not cure it."""
        workers, process = self._workers(life), life.process
        if failure := next((worker.failure for worker in workers if worker.failure), None):
            return f"raised an error:\n{failure['traceback']}", failure["fatal"]
        worker, now = workers[0], time.monotonic()
        if (code := process.exit_code) is not None:
            life.exited_s += self.elapsed
            if worker.state == "ended":
                return None
            if code < 0:
                return f"was killed by {signal.strsignal(-code)} (signal {-code})", False
            return (f"exited with code {code}", False) if life.exited_s > LAST_WORDS_S else None
        stopped = worker.silent_s > HEARTBEAT_S + PASS_S and process.is_stopped()
        life.stopped_s = life.stopped_s + self.elapsed if stopped else 0.0
        if life.stopped_s > STOPPED_S:
            return "was stopped by a signal", False
        # A follower waits for its leader in silence, and one that hangs silences the leader.
        if stopped or life is not group.lives[0]:
            return None
        if worker.role in ("collector", "evaluator"):
            self._name_silence(group, worker)
        # Threads share the GIL and the GPU, so one's slow step holds up the others.
        slowest = max(each.slowest_step_s for each in workers)
        for each in [worker, *(thread for thread in workers[1:] if thread.state != "ended")]:
            role = each.role if each is worker else "thread"
            if each.silent_s > group.policy.patience(role, each.state, slowest, now):
                group.policy.hung(now, each.silent_s)
                for member in group.lives:
                    member.process.dump_stacks()
                who = "" if each is worker else f"has a thread, {each.name}, that "
                return f"{who}hung for {each.silent_s:.1f} s; its log shows where. {_SLOW}", False
        return None

    def restart(self, failure: Failure) -> str | None:
        """Arrange the post's next life, or return why it gets none."""
        group, now = failure.group, time.monotonic()
        if failure.fatal:
            return failure.message
        if (delay := group.policy.failed(failure.message, now)) is None:
            limit = f"training.max_restarts={group.policy.max_restarts}"
            return f"{group.names[0]} failed beyond {limit}. At first, {group.policy.first_cause}"
        self._registry.restarting(group.names)
        self._listener.notice(f"{failure.message}\nRestarting {group.names[0]}.")
        group.start_at = now + delay
        return None

    def stop(self, group: RestartGroup) -> None:
        if group.lives:
            while group.lives:
                life = group.lives.pop()
                life.process.end()
                self._tree.end(life.mark)
            for name in group.names:
                self._registry.ended(name)
            group.on_stop()

    def signal_all(self, number: int) -> None:
        for group in self.groups:
            for life in group.lives:
                life.process.send(number)

    def close(self) -> None:
        for group in self.groups:
            self.stop(group)
        self._inbox.close()
