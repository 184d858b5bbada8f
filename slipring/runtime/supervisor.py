"""Keeps a run's processes alive until it is over, and then ends them in order.

    RUN --goal, signal or crash loop--> DRAIN --collectors ended--> FINISH --learner saved--> over

Each pass compares what the phase wants with what is running, so a failure in any phase takes the
same path.
"""

import contextlib
import math
from functools import partial

from slipring.ipc.channels import Channels, Phase
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime.jobs import Jobs
from slipring.runtime.monitor import Monitor
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
from slipring.runtime.process_pool import Failure, ProcessPool, RestartGroup
from slipring.runtime.worker import Job

# How long an interrupted run waits for collectors to finish their step; and the least that a
# completed one waits for a silent collector.
DRAIN_S, COMPLETED_DRAIN_S = 5.0, 20.0


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        channels: Channels,
        jobs: Jobs,
        monitor: Monitor,
        outcome: Outcome,
        tree: ProcessTree,
    ) -> None:
        self._channels, self._monitor, self._outcome = channels, monitor, outcome
        self._pool = pool = ProcessPool(plan.config.training, monitor, tree)
        # In lock step the learner must wait, and on a cluster this is the relay's to say.
        self._marks_absence = plan.config.training.mode == "async" and not plan.node_cpus

        def learners(epoch: int) -> list[list[Job]]:
            beside = [jobs.server()] if plan.inference_host == "thread" else []
            return [[jobs.learner(epoch), *beside], *([job] for job in jobs.followers(epoch))]

        def close_rings() -> None:
            for index in range(plan.num_collectors):
                monitor.ledger.close_collector(index)

        self._learner = pool.add(learners)
        if plan.inference_host == "process":
            pool.add(lambda _: [[jobs.server()]])
        if plan.node_cpus:
            self._collectors = [pool.add(lambda epoch: [[jobs.relay(epoch)]], close_rings)]
        else:
            self._collectors = [
                pool.add(
                    partial(jobs.collector_alone, i), partial(monitor.ledger.close_collector, i)
                )
                for i in range(plan.num_collectors)
            ]
        self._evaluator: RestartGroup | None = None
        if plan.config.training.eval_interval:
            self._evaluator = pool.add(lambda _: [[jobs.evaluator()]])
        self._phase, self._phase_s = Phase.RUN, 0.0

    def run(self) -> None:
        with contextlib.closing(self._pool) as pool, self._outcome.suspending(pool.signal_all):
            while self._advance():
                if self._phase == Phase.RUN:
                    pool.start_missing()
                for failure in pool.watch():
                    self._failed(failure)
                if self._marks_absence:
                    self._channels.mark_absent(
                        [pool.is_silent(group) for group in self._collectors]
                    )
                self._phase_s += pool.elapsed
                self._monitor.tick()

    def _enter(self, phase: Phase) -> None:
        self._phase, self._phase_s = phase, 0.0
        self._channels.enter(phase)

    def _advance(self) -> bool:
        """Move the phase on. False when the run is over."""
        pool, outcome, learner = self._pool, self._outcome, self._learner
        if outcome.cut_short and (
            not learner.lives or pool.state(learner) in ("starting", "compiling")
        ):
            # No learner holds anything that is not saved already.
            return False
        if self._phase == Phase.RUN and (pool.state(learner) == "done" or outcome.cut_short):
            self._enter(Phase.DRAIN)
        if self._phase == Phase.DRAIN:
            late = outcome.cut_short and self._phase_s > DRAIN_S
            for group in self._collectors:
                waited = self._phase_s > max(COMPLETED_DRAIN_S, 2 * pool.slowest_step_s(group))
                if late or (waited and pool.is_silent(group)) or pool.state(group) == "starting":
                    pool.stop(group)
            if not any(group.lives for group in self._collectors):
                self._enter(Phase.FINISH)
        # A run that completes also waits for the score of its last weights.
        scoring = self._evaluator is not None and self._evaluator.lives
        return self._phase != Phase.FINISH or bool(learner.lives or scoring)

    def _failed(self, failure: Failure) -> None:
        group = failure.group
        if group is self._learner and self._outcome.cut_short:
            self._outcome.fail(failure.message)
        elif self._phase != Phase.RUN and group is not self._learner:
            self._monitor.notice(failure.message)
        elif (refusal := self._pool.restart(failure)) and group is self._evaluator:
            group.start_at = math.inf
            self._monitor.notice(f"{refusal}\nTraining goes on without evaluation.")
        elif refusal:
            self._outcome.fail(refusal)
        elif self._phase != Phase.RUN:
            # The new learner starts from a checkpoint, and needs the steps since then again.
            for other in self._collectors:
                self._pool.stop(other)
            self._enter(Phase.RUN)
