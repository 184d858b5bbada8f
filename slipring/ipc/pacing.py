"""Pacing in both directions, in rounds.

The learner makes every update that is due, takes in the steps that have arrived, publishes its
weights, and lets each collector go `LEAD` vector steps past what it has delivered. Collectors take
those while the learner trains on the round before. So collection is never more than two rounds
ahead of the updates, and no update is made before its steps have arrived.
"""

from collections.abc import Sequence
from dataclasses import dataclass

LEAD = 4


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """The relation between a run's environment steps and its updates."""

    num_envs: int
    updates_per_step: int
    learning_starts: int
    total_steps: int

    def updates_due(self, steps: int) -> int:
        trained = min(steps, self.total_steps) - self.learning_starts
        return max(0, self.updates_per_step * trained // self.num_envs)

    def steps_behind(self, updates: int) -> int:
        """The fewest steps after which so many updates are due."""
        trained = -(-updates * self.num_envs // self.updates_per_step)
        return trained + self.learning_starts if updates else 0

    def step_limit(self, steps: int) -> int:
        """Where all credit together stops, after so many steps.

        At `learning_starts` until that is reached, so that exactly those steps are random.
        """
        warming_up = steps < self.learning_starts
        return min(self.total_steps, self.learning_starts) if warming_up else self.total_steps


def share_credit(
    steps_left: int,
    delivered: Sequence[int],
    credit: Sequence[int],
    envs: Sequence[int],
    absent: Sequence[bool],
) -> list[int]:
    """New credit for collectors of `envs` environments that have `delivered` so many steps.

    Together they may take `steps_left` more, to within a vector step. Those who are `absent` give
    theirs back.
    """
    triples = zip(credit, delivered, absent, strict=True)
    limits = [given if gone else max(owed, given) for owed, given, gone in triples]
    spare = steps_left - (sum(limits) - sum(delivered))
    for lead in range(1, LEAD + 1):
        for index, size in enumerate(envs):
            room = limits[index] + size <= delivered[index] + lead * size
            if spare > 0 and room and not absent[index]:
                limits[index] += size
                spare -= size
    return limits
