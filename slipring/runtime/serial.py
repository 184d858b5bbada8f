"""The whole run in the calling process, so that a breakpoint in an environment works."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from slipring.envs.seeds import GlobalGenerators
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime.jobs import Jobs
from slipring.runtime.monitor import Monitor
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
from slipring.runtime.worker import Job, WorkerLoop


class SerialRun:
    """Steps each worker in turn. Nothing is restarted: an error ends the run."""

    def __init__(
        self, plan: Plan, channels: Channels, jobs: Jobs, monitor: Monitor, outcome: Outcome
    ) -> None:
        self._channels, self._monitor, self._outcome = channels, monitor, outcome
        collectors = [jobs.collector(index, 0) for index in range(plan.num_collectors)]
        self._jobs = [jobs.learner(), jobs.server(), *collectors]
        if plan.config.training.eval_interval:
            self._jobs.append(jobs.evaluator())
        self._live: dict[Job, WorkerLoop | None] = {}
        self._evaluators = GlobalGenerators()

    def run(self, tree: ProcessTree) -> None:
        threads, workers = torch.get_num_threads(), self._monitor.registry.workers
        learner = self._jobs[0]
        try:
            for job in self._jobs:
                self._monitor.registry.started(job.name, job.role, os.getpid(), 0)
                if not self._outcome.cut_short:
                    self._live[job] = None
                    # No later, or a service that a sink starts would be ended with the run.
                    with tree.adopting_children():
                        self._turn(job)
            while not self._outcome.cut_short and workers["learner"].state != "done":
                self._pass()
            self._channels.enter(Phase.DRAIN)
            while learner in self._live and any(job.role == "collector" for job in self._live):
                self._pass()
            self._channels.enter(Phase.FINISH)
            while learner in self._live or (self._live and not self._outcome.cut_short):
                self._pass()
        finally:
            torch.set_num_threads(threads)
            for job in self._jobs:
                self._monitor.registry.ended(job.name)
            for index in range(len(self._channels.ingress)):
                self._monitor.ledger.close_collector(index)

    def _pass(self) -> None:
        for job in list(self._live):
            self._turn(job)
        self._monitor.tick()

    def _turn(self, job: Job) -> None:
        report = partial(self._report, job.name)
        # The thread count can change how a product rounds, so it matches the other modes.
        torch.set_num_threads(job.threads)
        try:
            with self._apart() if job.role == "evaluator" else contextlib.nullcontext():
                if (loop := self._live[job]) is None:
                    loop = self._live[job] = WorkerLoop(job, report)
                    loop.start()
                loop.step()
            if loop.worker.finished:
                del self._live[job]
                loop.close()
        except Exception as error:
            self._live.pop(job, None)
            job.report_failure(report, error)
            failure = self._monitor.registry.workers[job.name].failure
            assert failure is not None
            self._outcome.fail(f"{job.name} raised an error:\n{failure['traceback'].rstrip()}")

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Give the evaluator global generators of its own, as its process would have."""
        collectors = GlobalGenerators()
        self._evaluators.restore()
        try:
            yield
        finally:
            self._evaluators = GlobalGenerators()
            collectors.restore()

    def _report(self, name: str, kind: str, **fields: Any) -> None:
        self._monitor.receive({"kind": kind, "name": name, "epoch": 0, **fields})
