"""A run with a process for each worker, which are replaced when they fail."""

import contextlib
import math
import pkgutil
from collections.abc import Callable
from functools import partial

from slipring.ipc.channels import Channels, Phase
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime.jobs import Jobs
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
from slipring.runtime.process_pool import ProcessPool
from slipring.runtime.reporter import Reporter
from slipring.runtime.restart_group import Fault, RestartGroup
from slipring.runtime.sequence import RunSequence
from slipring.runtime.worker import Job


class Supervisor:
    """The launcher's loop: it keeps a run's processes alive until the run is over."""

    def __init__(
        self,
        plan: Plan,
        channels: Channels,
        jobs: Jobs,
        reporter: Reporter,
        outcome: Outcome,
        tree: ProcessTree,
    ) -> None:
        self._channels, self._reporter, self._outcome = channels, reporter, outcome
        self._pool = pool = ProcessPool(plan.config.training, reporter, tree)
        topology, ledger = plan.topology, reporter.state.ledger
        # In lock step the learner must wait, and on a cluster this is the relay's to say.
        self._marks_absence = plan.config.training.mode == "async" and not topology.node_cpus

        def learners(epoch: int) -> list[list[Job]]:
            hosted = [[jobs.learner(rank, epoch)] for rank in range(len(topology.learner_devices))]
            hosted[0] += [jobs.server()] if topology.inference_host == "thread" else []
            return hosted

        self._learner = pool.add_group(learners)
        if topology.inference_host == "process":
            pool.add(lambda _: jobs.server())
        self._collectors = [
            pool.add(partial(jobs.collector, index), partial(ledger.close_collector, index))
            for index in range(topology.local_collectors)
        ]
        if topology.node_cpus:
            # By name, so that nothing but a run on a cluster imports Ray.
            relay_job = pkgutil.resolve_name("slipring.runtime.cluster.relay:relay_job")
            relay = partial(relay_job, plan, channels, jobs)
            self._collectors.append(pool.add(relay, ledger.close_collectors))
        self._evaluator = pool.add(lambda _: jobs.evaluator()) if plan.evaluator else None
        self._sequence = RunSequence(channels, self._collectors, self._learner, self._evaluator)

    def run(self, on_started: Callable[[], None]) -> None:
        with contextlib.closing(self._pool) as pool, self._outcome.suspending(pool.signal_all):
            while self._sequence.advance(pool.elapsed, cut_short=self._outcome.cut_short):
                if self._sequence.phase == Phase.RUN:
                    pool.start_missing()
                    on_started()
                for group, fault in pool.watch():
                    self._failed(group, fault)
                if self._marks_absence:
                    self._channels.mark_absent([group.silent for group in self._collectors])
                self._reporter.tick()

    def _failed(self, group: RestartGroup, fault: Fault) -> None:
        ending = self._sequence.phase != Phase.RUN
        if group is self._learner and self._outcome.cut_short:
            self._outcome.fail(fault.message)
        elif ending and group is not self._learner:
            self._reporter.notice(fault.message)
        elif (refusal := group.restart(fault)) and group is self._evaluator:
            group.start_at = math.inf
            self._reporter.notice(f"{refusal}\nTraining goes on without evaluation.")
        elif refusal:
            self._outcome.fail(refusal)
        elif ending:
            self._sequence.collect_again()
