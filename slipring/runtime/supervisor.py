"""Keeps a run's processes alive until it is over, and then ends them in order.

    RUN --goal, signal or crash loop--> DRAIN --collectors ended--> FINISH --learner saved--> over

Each pass compares what the phase wants with what is running, so a failure in any phase takes the
same path.
"""

import contextlib
import math
from functools import partial

from slipring.ipc.channels import Channels, Phase
from slipring.ipc.family import Family
from slipring.runtime.crew import Crew, Failure, Post
from slipring.runtime.jobs import Jobs
from slipring.runtime.monitor import Monitor
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan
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
        family: Family,
    ) -> None:
        self._channels, self._monitor, self._outcome = channels, monitor, outcome
        self._crew = crew = Crew(plan.config.training, monitor, family)
        # In lock step the learner must wait, and on a cluster this is the relay's to say.
        self._marks_absence = plan.config.training.mode == "async" and not plan.node_cpus

        def learners(epoch: int) -> list[list[Job]]:
            beside = [jobs.server()] if plan.inference_host == "thread" else []
            return [[jobs.learner(epoch), *beside], *([job] for job in jobs.followers(epoch))]

        def close_rings() -> None:
            for index in range(plan.num_collectors):
                monitor.books.close_collector(index)

        self._learner = crew.add(learners)
        if plan.inference_host == "process":
            crew.add(lambda _: [[jobs.server()]])
        if plan.node_cpus:
            self._collectors = [crew.add(lambda epoch: [[jobs.relay(epoch)]], close_rings)]
        else:
            self._collectors = [
                crew.add(
                    partial(jobs.collector_alone, i), partial(monitor.books.close_collector, i)
                )
                for i in range(plan.num_collectors)
            ]
        self._evaluator: Post | None = None
        if plan.config.training.eval_interval:
            self._evaluator = crew.add(lambda _: [[jobs.evaluator()]])
        self._phase, self._phase_s = Phase.RUN, 0.0

    def run(self) -> None:
        with contextlib.closing(self._crew) as crew, self._outcome.suspending(crew.signal_all):
            while self._advance():
                if self._phase == Phase.RUN:
                    crew.start_missing()
                for failure in crew.watch():
                    self._failed(failure)
                if self._marks_absence:
                    self._channels.mark_absent([crew.is_silent(post) for post in self._collectors])
                self._phase_s += crew.elapsed
                self._monitor.tick()

    def _enter(self, phase: Phase) -> None:
        self._phase, self._phase_s = phase, 0.0
        self._channels.enter(phase)

    def _advance(self) -> bool:
        """Move the phase on. False when the run is over."""
        crew, outcome, learner = self._crew, self._outcome, self._learner
        if outcome.cut_short and (
            not learner.lives or crew.state(learner) in ("starting", "compiling")
        ):
            # No learner holds anything that is not saved already.
            return False
        if self._phase == Phase.RUN and (crew.state(learner) == "done" or outcome.cut_short):
            self._enter(Phase.DRAIN)
        if self._phase == Phase.DRAIN:
            late = outcome.cut_short and self._phase_s > DRAIN_S
            for post in self._collectors:
                waited = self._phase_s > max(COMPLETED_DRAIN_S, 2 * crew.slowest_step_s(post))
                if late or (waited and crew.is_silent(post)) or crew.state(post) == "starting":
                    crew.vacate(post)
            if not any(post.lives for post in self._collectors):
                self._enter(Phase.FINISH)
        # A run that completes also waits for the score of its last weights.
        scoring = self._evaluator is not None and self._evaluator.lives
        return self._phase != Phase.FINISH or bool(learner.lives or scoring)

    def _failed(self, failure: Failure) -> None:
        post = failure.post
        if post is self._learner and self._outcome.cut_short:
            self._outcome.fail(failure.message)
        elif self._phase != Phase.RUN and post is not self._learner:
            self._monitor.notice(failure.message)
        elif (refusal := self._crew.restart(failure)) and post is self._evaluator:
            post.start_at = math.inf
            self._monitor.notice(f"{refusal}\nTraining goes on without evaluation.")
        elif refusal:
            self._outcome.fail(refusal)
        elif self._phase != Phase.RUN:
            # The new learner starts from a checkpoint, and needs the steps since then again.
            for other in self._collectors:
                self._crew.vacate(other)
            self._enter(Phase.RUN)
