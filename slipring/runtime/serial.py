"""The whole run in the calling process, so that a breakpoint in an environment works."""

import contextlib
import os
from collections.abc import Iterator

import torch

from slipring.envs.seeds import GlobalGenerators
from slipring.ipc.channels import Channels
from slipring.ipc.process_tree import ProcessTree
from slipring.ipc.records import Message, Record
from slipring.runtime.jobs import Jobs
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
from slipring.runtime.reporter import Reporter
from slipring.runtime.sequence import RunSequence
from slipring.runtime.worker import Job, WorkerLoop


class InProcessWorker:
    """A worker that takes turns with others in this process. An error in it fails the run."""

    def __init__(self, job: Job, reporter: Reporter, outcome: Outcome) -> None:
        self._job, self._reporter, self._outcome = job, reporter, outcome
        self._loop: WorkerLoop | None = None
        reporter.registry.started(job.name, job.role, os.getpid(), 0)
        self._health, self.alive = reporter.registry.workers[job.name], True
        # The evaluator has global generators of its own, as its process would have.
        self._generators = GlobalGenerators() if job.role == "evaluator" else None

    @property
    def state(self) -> str:
        return self._health.state

    def is_overdue(self, waited_s: float, least_s: float) -> bool:
        return False

    def stop(self) -> None:
        self.alive = False
        self._reporter.registry.ended(self._job.name)

    def take_turn(self) -> None:
        """Step it once. The first turn builds it."""
        job = self._job
        # The thread count can change how a product rounds, so it matches the other modes.
        torch.set_num_threads(job.threads)
        try:
            with self._own_generators() if self._generators else contextlib.nullcontext():
                if self._loop is None:
                    self._loop = WorkerLoop(job, self._report)
                    self._loop.start()
                self._loop.step()
            if self._loop.worker.finished:
                self._loop.close()
                self.stop()
        except Exception as error:
            job.report_failure(self._report, error)
            assert self._health.failure is not None
            self._outcome.fail(
                f"{job.name} raised an error:\n{self._health.failure.traceback.rstrip()}"
            )
            self.stop()

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        assert self._generators is not None
        others = GlobalGenerators()
        self._generators.restore()
        try:
            yield
        finally:
            self._generators = GlobalGenerators()
            others.restore()

    def _report(self, record: Record) -> None:
        self._reporter.receive(Message(self._job.name, 0, record))


def run_serially(
    plan: Plan,
    channels: Channels,
    jobs: Jobs,
    reporter: Reporter,
    outcome: Outcome,
    tree: ProcessTree,
) -> None:
    """Step each worker in turn until the run is over. Nothing is restarted."""

    def host(job: Job) -> InProcessWorker:
        return InProcessWorker(job, reporter, outcome)

    learner, server = host(jobs.learner()), host(jobs.server())
    collectors = [host(jobs.collector(index)) for index in range(plan.topology.num_collectors)]
    evaluator = host(jobs.evaluator()) if plan.evaluator else None
    workers = [learner, server, *collectors, *filter(None, [evaluator])]
    sequence, threads = (
        RunSequence(channels, collectors, learner, evaluator),
        torch.get_num_threads(),
    )
    try:
        # Only while they are built, or a service that a logger starts would be ended with the run.
        with tree.adopting_children():
            for worker in workers:
                if outcome.cut_short:
                    worker.stop()
                else:
                    worker.take_turn()
        while sequence.advance(cut_short=outcome.cut_short):
            for worker in workers:
                if worker.alive:
                    worker.take_turn()
            reporter.tick()
    finally:
        torch.set_num_threads(threads)
        for worker in workers:
            worker.stop()
        reporter.state.ledger.close_collectors()
