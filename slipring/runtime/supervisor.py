"""Keeps a run's processes alive until it is over, and then ends them in order.

    RUN --goal, signal or crash loop--> DRAIN --collectors ended--> FINISH --learner saved--> over

Each pass compares what the phase wants with what is running, so a failure in any phase takes the
same path.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait

from slipring.health.workers import WorkerHealth
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.control import Inbox
from slipring.runtime.jobs import Jobs
from slipring.runtime.monitor import Monitor
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
from slipring.runtime.process import Process
from slipring.runtime.restarts import STOPPED_S, RestartPolicy
from slipring.runtime.worker import HEARTBEAT_S, Job

PASS_S = 0.05
# How long a last record may trail its sender's exit.
LAST_WORDS_S = 0.5
# How long an interrupted run waits for collectors to finish their step.
DRAIN_S = 5.0

_SLOW = "If it was only slow, raise training.hang_timeout_s."


@dataclass(kw_only=True)
class _Post:
    """A place that one process at a time fills."""

    # Its workers' names, the main one first, and their jobs for a given epoch.
    names: list[str]
    jobs: Callable[[int], list[Job]]
    policy: RestartPolicy
    collector: int | None = None
    process: Process | None = None
    epoch: int = -1
    start_at: float = 0.0
    stopped_s: float = 0.0
    exited_s: float = 0.0

    @property
    def name(self) -> str:
        return self.names[0]


class Supervisor:
    def __init__(
        self, plan: Plan, channels: Channels, jobs: Jobs, monitor: Monitor, outcome: Outcome
    ) -> None:
        self._channels, self._monitor, self._outcome = channels, monitor, outcome
        training = plan.config.training

        def post(jobs: Callable[[int], list[Job]], collector: int | None = None) -> _Post:
            names = [job.name for job in jobs(0)]
            policy = RestartPolicy(
                max_restarts=training.max_restarts, hang_timeout_s=training.hang_timeout_s
            )
            return _Post(names=names, jobs=jobs, policy=policy, collector=collector)

        def collector(index: int, epoch: int) -> list[Job]:
            return [jobs.collector(index, epoch)]

        self._collectors = [post(partial(collector, i), i) for i in range(plan.num_collectors)]
        if plan.inference_host == "thread":
            hosts = [post(lambda _: [jobs.learner(), jobs.server()])]
        else:
            hosts = [post(lambda _: [jobs.learner()]), post(lambda _: [jobs.server()])]
        self._learner, self._posts = hosts[0], [*hosts, *self._collectors]
        self._phase, self._phase_s = Phase.RUN, 0.0

    def run(self) -> None:
        self._inbox = Inbox()
        try:
            with self._outcome.suspending(self._signal_all):
                before = time.monotonic()
                while self._advance():
                    self._start_missing()
                    live = [post.process for post in self._posts if post.process]
                    wait([p.sentinel for p in live if p.exit_code is None], PASS_S)
                    # Time in which the supervisor itself did not run says nothing about others.
                    now = time.monotonic()
                    elapsed, before = min(now - before, 5 * PASS_S), now
                    self._phase_s += elapsed
                    self._monitor.age(elapsed)
                    for record in self._inbox.receive():
                        self._monitor.receive(record)
                    for post in self._posts:
                        self._inspect(post, elapsed)
                    self._monitor.tick()
        finally:
            for post in self._posts:
                self._vacate(post)
            self._inbox.close()

    def _signal_all(self, number: int) -> None:
        for post in self._posts:
            if post.process:
                post.process.send(number)

    def _enter(self, phase: Phase) -> None:
        self._phase, self._phase_s = phase, 0.0
        self._channels.enter(phase)

    def _state(self, post: _Post) -> str:
        return self._monitor.workers[post.name].state

    def _advance(self) -> bool:
        """Move the phase on. False when the run is over."""
        outcome, learner = self._outcome, self._learner
        if outcome.cut_short and (
            not learner.process or self._state(learner) in ("starting", "compiling")
        ):
            # No learner holds anything that is not saved already.
            return False
        done = learner.process is not None and self._state(learner) == "done"
        if self._phase == Phase.RUN and (done or outcome.cut_short):
            self._enter(Phase.DRAIN)
        if self._phase == Phase.DRAIN:
            late = outcome.cut_short and self._phase_s > DRAIN_S
            for post in self._collectors:
                if post.process and (late or self._state(post) == "starting"):
                    self._vacate(post)
            if not any(post.process for post in self._collectors):
                self._enter(Phase.FINISH)
        return self._phase != Phase.FINISH or learner.process is not None

    def _start_missing(self) -> None:
        for post in self._posts if self._phase == Phase.RUN else ():
            if not post.process and time.monotonic() >= post.start_at:
                post.epoch += 1
                jobs = post.jobs(post.epoch)
                log = self._monitor.run_dir.log(post.name)
                post.process = Process(jobs, self._inbox.address, post.epoch, log)
                post.stopped_s = post.exited_s = 0.0
                for job in jobs:
                    self._monitor.started(job.name, job.role, post.process.pid, post.epoch)

    def _inspect(self, post: _Post, elapsed: float) -> None:
        if not (process := post.process):
            return
        workers = [self._monitor.workers[name] for name in post.names]
        failure = next((worker.failure for worker in workers if worker.failure), None)
        if failure:
            self._failed(post, f"raised an error:\n{failure['traceback']}", failure["fatal"])
        elif (code := process.exit_code) is not None:
            post.exited_s += elapsed
            if workers[0].state == "ended":
                self._vacate(post)
            elif code < 0:
                self._failed(post, f"was killed by {signal.strsignal(-code)} (signal {-code})")
            elif post.exited_s > LAST_WORDS_S:
                self._failed(post, f"exited with code {code}")
        else:
            self._watch(post, process, workers[0], elapsed)

    def _watch(self, post: _Post, process: Process, worker: WorkerHealth, elapsed: float) -> None:
        """Replace a live process that has been stopped, or silent for too long."""
        stopped = worker.silent_s > HEARTBEAT_S + PASS_S and process.is_stopped()
        post.stopped_s = post.stopped_s + elapsed if stopped else 0.0
        now = time.monotonic()
        patience = post.policy.patience(worker.role, worker.state, worker.slowest_step_s, now)
        if post.stopped_s > STOPPED_S:
            self._failed(post, "was stopped by a signal")
        elif not stopped and worker.silent_s > patience:
            post.policy.hung(now)
            process.dump_stacks()
            self._failed(post, f"hung for {worker.silent_s:.1f} s; its log shows where. {_SLOW}")

    def _vacate(self, post: _Post) -> None:
        if post.process:
            post.process.end()
            post.process = None
            for name in post.names:
                self._monitor.ended(name)
            if post.collector is not None:
                self._monitor.books.close_collector(post.collector)

    def _failed(self, post: _Post, cause: str, fatal: bool = False) -> None:
        self._vacate(post)
        message, now = f"{post.name} {cause}".rstrip(), time.monotonic()
        if post is self._learner and self._outcome.cut_short:
            self._outcome.fail(message)
        elif self._phase != Phase.RUN and post is not self._learner:
            self._monitor.notice(message)
        elif fatal:
            self._outcome.fail(message)
        elif (delay := post.policy.failed(message, now)) is None:
            limit = f"training.max_restarts={post.policy.max_restarts}"
            self._outcome.fail(
                f"{post.name} failed beyond {limit}. At first, {post.policy.first_cause}"
            )
        else:
            self._monitor.restarting(post.names, message)
            post.start_at = now + delay
            if self._phase != Phase.RUN:
                # The new learner starts from a checkpoint, and needs the steps since then again.
                for other in self._collectors:
                    self._vacate(other)
                self._enter(Phase.RUN)
