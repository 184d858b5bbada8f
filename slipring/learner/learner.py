"""The learner: take rows in, make the updates that are due, publish weights, grant credit."""

import copy
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from slipring.data.devices import arrays_on
from slipring.data.progress import Progress
from slipring.data.scores import RecentScore, combine
from slipring.data.tensors import flatten
from slipring.ipc.arena import Fence
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.ingress import IngressReader, Slot
from slipring.ipc.pacing import Pacing, share_credit
from slipring.ipc.records import Training
from slipring.ipc.weight_board import WeightWriter
from slipring.learner.threads import ThreadTuner, UpdateThreads, team_choices
from slipring.learner.updater import Updater
from slipring.learner.uploads import SlotUploader

# So many skipped updates, with no good one among them, are divergence.
MOST_SKIPPED = 100


class DivergedError(ArithmeticError):
    """A loss or a weight is no longer finite."""

    def __init__(self, what: str, updates: int) -> None:
        super().__init__(
            f"training diverged by update {updates:,}: {what} is not finite. Lower "
            "algo.learning_rate, scale the rewards, or set algo.normalize_observations"
        )


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """What the learner's loop needs beside its `Updater`."""

    pacing: Pacing
    stop_at_return: float | None
    # Wait for every collector's whole round and take them in order, whatever the scheduling.
    lockstep: bool
    # False in the user's process, whose threads must be left where they are.
    own_process: bool
    # False where the first weights are worth acting with, from the first step.
    random_at_first: bool = True


class Learner:
    """The learner's loop: it ingests rows, updates, publishes weights and grants credit.

    `step` makes one update or begins one round, and returns False when it can do neither. On a GPU
    all of that is only queued. Slots are freed and weights published as the GPU gets there, and the
    host waits for that only once the next updates are queued behind it.
    """

    waiting_on = "rows"

    def __init__(self, spec: LearnerSpec, updater: Updater, channels: Channels) -> None:
        self._spec, self._fence, self.updater = spec, Fence(), updater
        self.progress = Progress()
        self.pending = DeferredActions(arrays_on(updater.device).marker())
        self._uploads = SlotUploader(updater.device)
        self._channels, self._envs = channels, channels.envs
        ends = zip(channels.ingress, channels.collector_bells, strict=True)
        self._rings = [IngressReader(*end, self.pending) for end in ends]
        self._credit, self._use_policy = channels.credit.array(), channels.use_policy.array()
        self._phase, self._absent = channels.phase.array(), channels.absent.array()
        self._known_absent, self._steps = self._absent.tolist(), channels.parameters.steps.array()
        self._board = WeightWriter(channels.weights)
        self._threads = UpdateThreads(updater.side, pin=spec.own_process)
        self._most_threads = torch.get_num_threads()
        self._tuner: ThreadTuner | None = None
        # The form of the update that it times.
        self._tuned = ""
        self._scores: list[RecentScore | None] = [None] * len(self._rings)
        self._published = -1
        self._due = self._lag = self._skipped_in_a_row = self._refilled_at = 0
        self._round_open = True
        # The clock, steps and updates before the first update and after the last.
        self._first: tuple[float, int, int] | None = None
        self._last = (0.0, 0, 0)
        self.finished, self.doing = False, "ingest"

    @property
    def goal_reached(self) -> bool:
        return self.progress.steps >= self._spec.pacing.total_steps or self._good_enough()

    @property
    def can_save(self) -> bool:
        return self.progress.updates % self._spec.pacing.updates_together == 0

    @property
    def state(self) -> str:
        updates = self.progress.updates
        caught_up = not self._round_open and self._due <= updates == self._published
        return "done" if caught_up and self.goal_reached else "running"

    def step(self) -> bool:
        phase = int(self._phase[0])
        # An interrupted run saves at once; the updates that it owes are made when it resumes.
        goes_on = phase == Phase.RUN or self.goal_reached or not self.can_save
        if self.progress.updates < self._due and goes_on:
            self.doing = "update"
            self.pending.settle(wait=False)
            self._update()
            self.pending.settle(wait=True)
            return True
        self.doing = "ingest"
        self.pending.settle(wait=True)
        self._fence()
        in_order = self._spec.lockstep and phase == Phase.RUN
        arrived, complete = self._ingest(in_order)
        absent, self._known_absent = self._known_absent, self._absent.tolist()
        if self._spec.pacing.whole_rounds and phase == Phase.RUN:
            owing = zip(self._rings, self._credit.tolist(), self._known_absent, strict=True)
            complete &= all(gone or ring.steps >= credit for ring, credit, gone in owing)
        self._round_open |= arrived or absent != self._known_absent
        if self._round_open and complete:
            self._begin_round(grant=phase == Phase.RUN)
            return True
        if self.goal_reached and self._published != self.progress.updates:
            # The last weights, for the evaluator.
            self._publish()
            return True
        self.finished = complete and phase == Phase.FINISH
        return arrived

    def refill(self) -> None:
        """Skip the updates of the next `learning_starts` steps, which would overfit a few rows."""
        pacing = self._spec.pacing
        if pacing.learning_starts:
            self._refilled_at = pacing.updates_due(self.progress.steps + pacing.learning_starts)

    def _update(self) -> None:
        progress = self.progress
        if (skipped := min(self._due, self._refilled_at) - progress.updates) > 0:
            progress.updates += skipped
            progress.updates_skipped += skipped
            return
        if self._tuner is None or self._tuned != self.updater.form:
            # No earlier, or the compiler would inherit a single core.
            choices = team_choices(self._most_threads, split=self.updater.split_share)
            self._tuner, self._tuned = ThreadTuner(choices, self._threads.use), self.updater.form
        if torch.get_num_threads() != self._tuner.teams.size:
            # In `serial` mode other workers use this thread too.
            torch.set_num_threads(self._tuner.teams.size)
        began = time.monotonic()
        if self._first is None:
            self._first = (began, progress.steps, progress.updates)
        most, together = self._due - progress.updates, self._spec.pacing.updates_together
        if together > 1:
            most = together - progress.updates % together
        progress.updates += self.updater.update(progress.updates, most)
        self._last = (time.monotonic(), progress.steps, progress.updates)
        # The thread count can change how a product rounds, so a reproducible run keeps its own.
        if not self._spec.lockstep:
            self._tuner.observe(self._last[0] - began)

    def _ingest(self, in_order: bool) -> tuple[bool, bool]:
        """Whether anything arrived, and whether a round may begin."""
        arrived = False
        for index, ring in enumerate(self._rings):
            while (slot := ring.peek()) is not None:
                if not self.updater.replay.can_add(len(slot.rows)):
                    return arrived, False
                self._uploads.take(slot.rows, self.updater.add, partial(ring.release, slot))
                self._count(index, slot)
                arrived = True
            if in_order and ring.steps < self._credit[index]:
                return arrived, False
        return arrived, True

    def _count(self, index: int, slot: Slot) -> None:
        progress = self.progress
        progress.steps += slot.steps
        progress.rows_ingested += len(slot.rows) - slot.relabelled
        progress.rows_relabelled += slot.relabelled
        if slot.score and not self._good_enough():
            self._scores[index] = slot.score
            # A node that has never been placed has no environments to count.
            there = [i for i, r in enumerate(self._rings) if r.steps or not self._known_absent[i]]
            if score := combine([self._scores[i] for i in there], [self._envs[i] for i in there]):
                progress.mean_return, progress.success_rate, progress.complete = score
        if slot.version >= 0:
            self._lag = max(self._lag, progress.updates - slot.version)

    def _good_enough(self) -> bool:
        wanted, mean = self._spec.stop_at_return, self.progress.mean_return
        return wanted is not None and mean is not None and self.progress.complete and mean > wanted

    def _begin_round(self, *, grant: bool) -> None:
        pacing, steps = self._spec.pacing, self.progress.steps
        self._round_open = False
        # Every learner needs a row to sample.
        if len(self.updater.replay) >= self.updater.shard.count:
            self._due = pacing.updates_due(steps)
        if not grant or self.goal_reached:
            return
        if self.progress.updates < self._due and not pacing.overlaps:
            # The next steps must come from the weights that these updates make.
            self._round_open = True
            return
        self._publish()
        delivered = [ring.steps for ring in self._rings]
        left, credit = pacing.step_limit(steps) - steps, self._credit.tolist()
        credit = share_credit(left, delivered, credit, self._envs, self._known_absent, pacing.lead)
        self.pending.then(partial(self._grant, credit, steps))

    def _grant(self, credit: list[int], steps: int) -> None:
        warming_up = self._spec.random_at_first and steps < self._spec.pacing.learning_starts
        self._use_policy[0], self._steps[0] = not warming_up, steps
        self._channels.grant(credit, self._fence)

    def _publish(self) -> None:
        if self._published != self.progress.updates:
            self._published, draft = self.progress.updates, self._board.draft()
            torch.from_numpy(draft).copy_(flatten(self.updater.policy_weights), non_blocking=True)
            self.pending.then(partial(self._announce, draft, self._published))

    def _announce(self, draft: np.ndarray, updates: int) -> None:
        if not np.isfinite(draft).all():
            raise DivergedError("the policy", updates)
        self._board.publish(updates)

    def stats(self) -> tuple[Training, dict[str, Any]]:
        """The run's figures and this worker's own, since the last call."""
        progress, (losses, updates, skipped) = self.progress, self.updater.read_metrics()
        progress.updates_skipped += skipped + self.updater.take_unmade()
        self._skipped_in_a_row = self._skipped_in_a_row + skipped if skipped == updates else 0
        if self._skipped_in_a_row >= MOST_SKIPPED:
            raise DivergedError("every step", progress.updates)
        for name, value in losses.items():
            if not math.isfinite(value):
                raise DivergedError(name, progress.updates)
        first = self._first or self._last
        seconds, steps, made = (b - a for a, b in zip(first, self._last, strict=True))
        lag, self._lag = self._lag, 0
        training = Training(
            progress=copy.copy(progress),
            losses=losses,
            policy_lag=lag,
            steps_per_second=steps / seconds if seconds else 0.0,
            updates_per_second=made / seconds if seconds else 0.0,
        )
        return training, {
            "policy_lag": lag,
            "has_updated": self._first is not None,
            "threads": self._tuner.teams.threads if self._tuner else self._most_threads,
            "update": self.updater.form,
            "replay_rows": len(self.updater.replay),
            "counts": {"updates": updates},
        }
