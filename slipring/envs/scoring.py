"""Playing whole episodes to score a policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from slipring.envs.protocol import EnvGroup

MOST_ENVS = 16


@dataclass
class Score:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)


def envs_for(episodes: int) -> int:
    """As many as can share the episodes evenly."""
    return max(count for count in range(1, MOST_ENVS + 1) if episodes % count == 0)


def play(
    env: EnvGroup,
    act: Callable[[np.ndarray], np.ndarray],
    score: Score,
    *,
    episodes: int,
    max_steps: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """Fill in `score`. Yields, before each step, which environments are still in their episode.

    All environments start together, and only the first episode of each counts. So one with short
    episodes gives no more than one with long ones, and episode i always has seed `seed + i`.
    """
    while len(score.returns) < episodes:
        observations = env.reset(seed + len(score.returns))
        playing = np.ones(len(observations), bool)
        returns, lengths = np.zeros(len(playing)), np.zeros(len(playing), int)
        while playing.any() and lengths.max() < max_steps:
            yield playing
            step = env.step(act(observations))
            returns += np.where(playing, step.reward, 0)
            lengths += playing
            playing = playing & ~(step.terminated | step.truncated)
            observations = step.observation
        score.returns += returns.tolist()
        score.lengths += lengths.tolist()
