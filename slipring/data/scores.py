"""How well the latest episodes went, with every environment counted equally."""

from collections.abc import Sequence
from typing import NamedTuple

# The run's mean rests on this many episodes, or on one for each environment if those are more.
RECENT_EPISODES = 10


class RecentScore(NamedTuple):
    """Means over some environments, each of which has finished an episode.

    Short episodes end first and end more often, so a mean over the latest ones would favour them.
    """

    mean_return: float
    # None until an environment says whether it succeeded.
    success_rate: float | None
    # Whether each environment has finished its whole share of the recent episodes.
    complete: bool


def combine(scores: Sequence[RecentScore | None], envs: Sequence[int]) -> RecentScore | None:
    """One score from those of groups of so many environments. None until every group has one."""
    if len(scores) == 1:
        return scores[0]
    known = [(score, count) for score, count in zip(scores, envs, strict=True) if score]
    if not known or len(known) < len(scores):
        return None
    rates = [s.success_rate * count for s, count in known if s.success_rate is not None]
    return RecentScore(
        sum(score.mean_return * count for score, count in known) / sum(envs),
        sum(rates) / sum(envs) if rates else None,
        all(score.complete for score, _ in known),
    )
