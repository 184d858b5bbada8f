"""The order in which a machine's workers end, in every mode and on a cluster's nodes.

    RUN --goal, signal or crash loop--> DRAIN --collectors ended--> FINISH --learner saved--> over

Each pass compares what the phase wants with what is running, so a failure in any phase takes the
same path.
"""

from collections.abc import Sequence
from typing import Protocol

from slipring.ipc.channels import Channels, Phase

# How long an interrupted run waits for collectors to finish their step; and the least that a
# completed one waits for a silent collector.
DRAIN_S, COMPLETED_DRAIN_S = 5.0, 20.0
# The states of a learner that holds nothing beyond its checkpoint.
_NOTHING_TO_SAVE = ("starting", "compiling")


class Supervised(Protocol):
    """A worker, as whoever runs it sees it."""

    @property
    def state(self) -> str:
        """The worker's own, `starting` before that, and `ended` while nothing runs."""

    @property
    def alive(self) -> bool: ...

    def is_overdue(self, waited_s: float, least_s: float) -> bool:
        """Whether it is silent, and `waited_s` is beyond both `least_s` and its slow steps."""

    def stop(self) -> None: ...


class RunSequence:
    """The phases of a run. It moves them on, and stops collectors that hold them up."""

    def __init__(
        self,
        channels: Channels,
        collectors: Sequence[Supervised],
        learner: Supervised | None = None,
        evaluator: Supervised | None = None,
    ) -> None:
        self._channels, self._collectors, self._learner = channels, collectors, learner
        # A run that completes also waits for the score of its last weights.
        self._last = [worker for worker in (learner, evaluator) if worker]
        self.phase, self._phase_s = Phase.RUN, 0.0

    def advance(self, elapsed: float = 0.0, *, cut_short: bool = False, done: bool = False) -> bool:
        """Move on after `elapsed` seconds. False once the run is over.

        `done` says that the goal is reached, where there is no learner here to say so.
        """
        learner, self._phase_s = self._learner, self._phase_s + elapsed
        if cut_short and learner and (not learner.alive or learner.state in _NOTHING_TO_SAVE):
            return False
        if self.phase == Phase.RUN and (cut_short or done or (learner and learner.state == "done")):
            self._enter(Phase.DRAIN)
        if self.phase == Phase.DRAIN:
            late = cut_short and self._phase_s > DRAIN_S
            for worker in self._collectors:
                overdue = worker.is_overdue(self._phase_s, COMPLETED_DRAIN_S)
                if late or overdue or worker.state == "starting":
                    worker.stop()
            if not any(worker.alive for worker in self._collectors):
                self._enter(Phase.FINISH)
        return self.phase != Phase.FINISH or any(worker.alive for worker in self._last)

    def collect_again(self) -> None:
        """Go back to RUN: a new learner starts from a checkpoint, and needs the steps since."""
        for worker in self._collectors:
            worker.stop()
        self._enter(Phase.RUN)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._phase_s = phase, 0.0
        self._channels.enter(phase)
