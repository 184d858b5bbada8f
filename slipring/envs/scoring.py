"""Playing whole episodes to score a policy."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from slipring.data.arrays import HOST
from slipring.envs.groups.checked import BadStepsError, CheckedGroup
from slipring.envs.groups.info_means import Sums
from slipring.policies.policy import Policy

MOST_ENVS = 16
# Tries at one episode, after which bad steps fail the evaluation.
MOST_TRIES = 20


@dataclass
class Score:
    """The episodes of one evaluation."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: int | None = None
    # Episodes that a bad step ended, and that were played again.
    dropped: int = 0
    # The mean of each number in the `info` of the episodes' last steps.
    final_info: dict[str, float] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else self.successes / len(self.returns)


def envs_for(episodes: int, trained_with: int) -> int:
    """How many environments an evaluation builds.

    The fewest that need no more rounds than the most would, which is what training had.
    """
    rounds = -(-episodes // min(MOST_ENVS, trained_with))
    return -(-episodes // rounds)


def play(
    env: CheckedGroup,
    policy: Policy,
    score: Score,
    *,
    episodes: int,
    max_steps: int,
    seed: int,
    seed_globals: Callable[[int], None],
) -> Iterator[np.ndarray]:
    """Play `episodes` deterministic episodes.

    Fill in `score`. Yields, before each step, which environments are still in their episode. All
    environments start together, and only the first episode of each counts. So one with short
    episodes gives no more than one with long ones, and episode i always has seed `seed + i`.
    """
    finals = Sums()
    while (done := len(score.returns)) < episodes:
        seed_globals(done)
        observations = env.reset(seed + done)
        policy.reset()
        playing = np.arange(done, done + len(observations)) < episodes
        returns, (lengths, tries) = np.zeros(len(playing)), np.zeros((2, len(playing)), int)
        while playing.any():
            yield playing
            step = env.step(policy.on_packed(observations))
            policy.reset(step.beginning)
            stepped = playing if step.resetting is None else playing & ~step.resetting
            returns += np.where(stepped, step.score, 0)
            lengths += stepped
            if step.dropped is not None:
                again = playing & step.dropped
                returns[again] = lengths[again] = 0
                tries += again
                if tries.max() >= MOST_TRIES:
                    raise BadStepsError(f"a bad step ended {MOST_TRIES} episodes in a row")
            ended = playing & step.over
            finals.add_ends(step.final_info, ended, HOST)
            if step.success is not None:
                score.successes = (score.successes or 0) + int((ended & step.success).sum())
            playing, observations = playing & ~ended & (lengths < max_steps), step.observation
        score.returns += returns[: episodes - done].tolist()
        score.lengths += lengths[: episodes - done].tolist()
        score.dropped += int(tries.sum())
    score.final_info = {name: total / count for name, (total, count) in finals.take().items()}
