"""Pacing in both directions, in rounds.

The learner makes every update that is due, takes in the steps that have arrived, publishes its
weights, and lets each collector go `LEAD` vector steps past what it has delivered. Collectors take
those while the learner trains on the round before. So collection is never more than two rounds
ahead of the updates, and no update is made before its steps have arrived.

On-policy, a round is a whole rollout, so weights are published only while no request is open.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

LEAD = 4


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """The relation between a run's environment steps and its updates."""

    num_envs: int
    updates_per_step: int
    learning_starts: int
    total_steps: int

    # The vector steps that a collector may go past what it has delivered.
    lead: int = LEAD
    # Whether a round waits for all the steps that it has given credit for.
    whole_rounds: ClassVar[bool] = False
    # Whether collectors get new credit before the updates that are due are made.
    overlaps: bool = True
    # The steps and the updates due by them when a resume last changed their ratio.
    origin: tuple[int, int] = (0, 0)

    @property
    def updates_together(self) -> int:
        """So many updates belong together, and no checkpoint comes between them."""
        return 1

    @property
    def _start(self) -> int:
        return max(self.learning_starts, self.origin[0])

    @property
    def _steps_per_update(self) -> float:
        return self.num_envs / self.updates_per_step

    def updates_due(self, steps: int) -> int:
        trained = min(steps, self.total_steps) - self._start
        return self.origin[1] + max(0, self.updates_per_step * trained // self.num_envs)

    def steps_behind(self, updates: int) -> int:
        """The fewest steps after which so many updates are due."""
        trained = -((self.origin[1] - updates) * self.num_envs // self.updates_per_step)
        return self._start + max(0, trained) if updates else 0

    def steps_trained(self, updates: int) -> float:
        """The steps after `learning_starts` that so many updates stand for. Schedules follow it."""
        since = max(0, updates - self.origin[1]) * self._steps_per_update
        return self._start - self.learning_starts + since

    def step_limit(self, steps: int) -> int:
        """Where all credit together stops, after so many steps.

        At `learning_starts` until that is reached, so that exactly those steps are random.
        """
        warming_up = steps < self.learning_starts
        return min(self.total_steps, self.learning_starts) if warming_up else self.total_steps


@dataclass(frozen=True, kw_only=True)
class RolloutPacing(Pacing):
    """On-policy pacing, in which a round is one rollout of `lead` vector steps and its updates."""

    updates_per_rollout: int
    whole_rounds = True

    @property
    def updates_together(self) -> int:
        return self.updates_per_rollout

    @property
    def rollout_size(self) -> int:
        return self.lead * self.num_envs

    @property
    def _steps_per_update(self) -> float:
        return self.rollout_size / self.updates_per_rollout

    def _rollouts(self, steps: int) -> int:
        return max(0, min(steps, self.total_steps) - self._start) // self.rollout_size

    def updates_due(self, steps: int) -> int:
        return self.origin[1] + self._rollouts(steps) * self.updates_per_rollout

    def steps_behind(self, updates: int) -> int:
        rollouts = -((self.origin[1] - updates) // self.updates_per_rollout)
        return self._start + max(0, rollouts) * self.rollout_size

    def step_limit(self, steps: int) -> int:
        return min(self.total_steps, self._start + (self._rollouts(steps) + 1) * self.rollout_size)


def share_credit(
    steps_left: int,
    delivered: Sequence[int],
    credit: Sequence[int],
    envs: Sequence[int],
    absent: Sequence[bool],
    most_lead: int = LEAD,
) -> list[int]:
    """New credit for collectors of `envs` environments that have `delivered` so many steps.

    Together they may take `steps_left` more, to within a vector step. Those who are `absent` give
    theirs back.
    """
    triples = zip(credit, delivered, absent, strict=True)
    limits = [given if gone else max(owed, given) for owed, given, gone in triples]
    spare = steps_left - (sum(limits) - sum(delivered))
    for lead in range(1, most_lead + 1):
        if spare <= 0:
            break
        for index, size in enumerate(envs):
            room = limits[index] + size <= delivered[index] + lead * size
            if spare > 0 and room and not absent[index]:
                limits[index] += size
                spare -= size
    return limits
