"""The learner: take rows in, make the updates that are due, publish weights, grant credit."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from slipring.algorithms import Algorithm
from slipring.data.schema import RowSchema
from slipring.ipc.arena import Fence
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.ingress import RECENT_EPISODES, IngressReader, Slot
from slipring.ipc.weight_board import WeightWriter
from slipring.learner.pacing import Pacing
from slipring.learner.progress import Progress
from slipring.learner.replay import Replay
from slipring.learner.threads import ThreadTuner
from slipring.learner.updater import Updater


class DivergedError(ArithmeticError):
    def __init__(self, what: str, updates: int) -> None:
        super().__init__(
            f"training diverged by update {updates:,}: {what} is not finite. Lower "
            "algo.learning_rate, scale the rewards, or set algo.normalize_observations"
        )


@dataclass(frozen=True, kw_only=True)
class LearnerPlan:
    algorithm: Algorithm
    schema: RowSchema
    pacing: Pacing
    batch_size: int
    replay_capacity: int
    device: str
    seed: int
    stop_at_return: float | None
    # Wait for every collector's whole round and take them in order, whatever the scheduling.
    lockstep: bool


class Learner:
    """`step` makes one update or begins one round, and returns False when it can do neither."""

    waiting_on = "rows"

    def __init__(self, plan: LearnerPlan, channels: Channels) -> None:
        self._plan, self._fence = plan, Fence()
        self.updater = Updater(plan.algorithm, plan.schema, plan.batch_size, plan.device, plan.seed)
        self.replay = Replay(plan.replay_capacity, plan.schema.nbytes, plan.device)
        self.progress = Progress()
        self._bells, self._envs = channels.collector_bells, [sum(g) for g in channels.groups]
        self._rings = [
            IngressReader(*end) for end in zip(channels.ingress, self._bells, strict=True)
        ]
        self._credit, self._use_policy = channels.credit.array(), channels.use_policy.array()
        self._phase = channels.phase.array()
        self._board = WeightWriter(channels.weights)
        policy = plan.algorithm.policy_weights(self.updater.state)
        self._policy = [tensor.view(-1) for tensor in policy.values()]
        self._tuner = ThreadTuner(torch.get_num_threads(), torch.set_num_threads)
        self._published = -1
        self._due = self._lag = 0
        self._round_open = True
        # The clock, steps and updates before the first update and after the last.
        self._first: tuple[float, int, int] | None = None
        self._last = (0.0, 0, 0)
        self.finished = False

    @property
    def goal_reached(self) -> bool:
        return self.progress.steps >= self._plan.pacing.total_steps or self._good_enough()

    @property
    def state(self) -> str:
        caught_up = not self._round_open and self.progress.updates >= self._due
        return "done" if caught_up and self.goal_reached else "running"

    def step(self) -> bool:
        phase = int(self._phase[0])
        # An interrupted run saves at once; the updates that it owes are made when it resumes.
        if self.progress.updates < self._due and (phase == Phase.RUN or self.goal_reached):
            self._update()
            return True
        self._fence()
        in_order = self._plan.lockstep and phase == Phase.RUN
        arrived, complete = self._ingest(in_order)
        self._round_open |= arrived
        if self._round_open and complete:
            self._begin_round(grant=phase == Phase.RUN)
            return True
        self.finished = complete and phase == Phase.FINISH
        return arrived

    def _update(self) -> None:
        progress = self.progress
        began, cpu_began = time.monotonic(), time.process_time()
        self._first = self._first or (began, progress.steps, progress.updates)
        self.updater.update(self.replay)
        progress.updates += 1
        self._last = (time.monotonic(), progress.steps, progress.updates)
        # The thread count can change how a product rounds, so a reproducible run keeps its own.
        if not self._plan.lockstep:
            self._tuner.observe(self._last[0] - began, time.process_time() - cpu_began)

    def _ingest(self, in_order: bool) -> tuple[bool, bool]:
        """Whether anything arrived, and whether a round may begin."""
        arrived = False
        for index, ring in enumerate(self._rings):
            while (slot := ring.peek()) is not None:
                if not self.replay.can_add(len(slot.rows)):
                    return arrived, False
                self._admit(slot)
                ring.release(slot)
                arrived = True
            if in_order and ring.steps < self._credit[index]:
                return arrived, False
        return arrived, True

    def _admit(self, slot: Slot) -> None:
        progress = self.progress
        self.replay.add(torch.from_numpy(slot.rows))
        progress.steps += slot.steps
        progress.rows_ingested += len(slot.rows)
        if slot.returns and not self._good_enough():
            progress.returns = (progress.returns + slot.returns)[-RECENT_EPISODES:]
        if slot.version >= 0:
            self._lag = max(self._lag, progress.updates - slot.version)

    def _good_enough(self) -> bool:
        wanted, returns = self._plan.stop_at_return, self.progress.returns
        if wanted is None or len(returns) < RECENT_EPISODES:
            return False
        return sum(returns) / len(returns) > wanted

    def _begin_round(self, *, grant: bool) -> None:
        pacing, steps = self._plan.pacing, self.progress.steps
        self._round_open = False
        if len(self.replay):
            self._due = pacing.updates_due(steps)
        if not grant or self.goal_reached:
            return
        self._publish()
        self._use_policy[0] = steps >= pacing.learning_starts
        before = self._credit.tolist()
        after = pacing.extend(steps, [ring.steps for ring in self._rings], before, self._envs)
        self._fence()
        self._credit[:] = after
        for bell, old, new in zip(self._bells, before, after, strict=True):
            if new != old:
                bell.ring()

    def _publish(self) -> None:
        updates = self.progress.updates
        if updates != self._published:
            draft = self._board.draft()
            torch.from_numpy(draft).copy_(torch.cat(self._policy))
            if not np.isfinite(draft).all():
                raise DivergedError("the policy", updates)
            self._board.publish(updates)
            self._published = updates

    def stats(self) -> dict[str, Any]:
        progress, losses = self.progress, self.updater.read_metrics()
        for name, value in losses.items():
            if not math.isfinite(value):
                raise DivergedError(name, progress.updates)
        first = self._first or self._last
        seconds, steps, updates = (b - a for a, b in zip(first, self._last, strict=True))
        lag, self._lag = self._lag, 0
        return {
            "progress": vars(progress).copy(),
            "losses": losses,
            "policy_lag": lag,
            "threads": self._tuner.threads,
            "replay_rows": len(self.replay),
            "span": {"seconds": seconds, "steps": steps, "updates": updates},
        }
