"""Returns, lengths and successes of episodes."""

import math
from collections import Counter
from typing import Any

import numpy as np

from slipring.data.arrays import HOST, Array, Arrays, to_numpy
from slipring.data.scores import RECENT_EPISODES, RecentScore
from slipring.envs.groups.protocol import Step

# The most steps, over all environments, that wait on a device to be read.
MOST_UNREAD = 2**22


class RecentEpisodes:
    """The latest episodes of each environment: its share of the run's `RECENT_EPISODES`."""

    def __init__(self, num_envs: int, run_envs: int) -> None:
        share = max(1.0, RECENT_EPISODES / run_envs)
        # Newest first. The oldest counts for whatever fraction is left of the share.
        self._weights = np.minimum(1, share - np.arange(math.ceil(share)))[:, None]
        self._returns, self._successes = np.zeros((2, len(self._weights), num_envs))
        self._counts, self._complete = np.zeros(num_envs, np.int64), False
        self._shares = (self._weights / share / num_envs).repeat(num_envs, 1)
        self._rated = False

    def add(self, which: np.ndarray, returns: np.ndarray, successes: np.ndarray | None) -> None:
        _push(self._returns, which, returns)
        self._rated |= successes is not None
        if self._rated:
            _push(self._successes, which, 0 if successes is None else successes)
        if not self._complete:
            self._counts[which] += 1
            self._complete = bool(self._counts.min() >= len(self._weights))

    def score(self) -> RecentScore | None:
        shares = self._shares
        if not self._complete:
            if not self._counts.all():
                return None
            shares = self._weights * (np.arange(len(shares))[:, None] < self._counts)
            shares /= shares.sum(0) * len(self._counts)
        rate = _mean(self._successes, shares) if self._rated else None
        return RecentScore(_mean(self._returns, shares), rate, self._complete)


def _mean(values: np.ndarray, shares: np.ndarray) -> float:
    """Measured from one of the values, so that equal ones give exactly that."""
    return float(values[0, 0] + np.vdot(shares, values - values[0, 0]))


def _push(history: np.ndarray, which: np.ndarray, values: Any) -> None:
    if len(history) > 1:
        history[1:, which] = history[:-1, which]
    history[0, which] = values


class EpisodeStats:
    """The returns and lengths of a group's episodes.

    On a device, rewards and endings gather there and cross together when they are read.
    """

    def __init__(self, num_envs: int, run_envs: int, arrays: Arrays = HOST) -> None:
        self._arrays, self.recent = arrays, RecentEpisodes(num_envs, run_envs)
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._unread: list[tuple[Array, ...]] = []
        self._totals: Counter[str] = Counter()
        # Whether `recent` has changed since this was last cleared.
        self.changed = False

    def add(self, step: Step) -> None:
        values = step.score, step.over, step.resetting, step.success, step.dropped
        if not self._arrays.deferred:
            self._count(*values)
            return
        given = [value is not None for value in values]
        stacked = self._arrays.xp.stack([self._arrays.adopt(v) for v in values if v is not None])
        self._unread.append((stacked, given))
        if len(self._unread) * len(self._returns) >= MOST_UNREAD:
            self._read()

    def take_totals(self) -> Counter[str]:
        """Sums since the last call, over ended episodes and over steps. Waits for the device."""
        self._read()
        totals, running = self._totals, {"reward_sum": self._returns, "steps": self._lengths}
        for (name, values), ended in zip(
            running.items(), ("return_sum", "length_sum"), strict=True
        ):
            totals[name] += totals[ended] + values.sum().item()
        self._totals = Counter({name: -values.sum().item() for name, values in running.items()})
        return totals

    def _read(self) -> None:
        if self._unread:
            rows = iter(to_numpy(self._arrays.xp.concatenate([s for s, _ in self._unread])))
            for _, given in self._unread:
                points = next(rows)
                self._count(points, *(next(rows) != 0 if there else None for there in given[1:]))
            self._unread.clear()

    def _count(self, points: np.ndarray, *masks: Any) -> None:
        over, resetting, success, dropped = masks
        returns, lengths, totals = self._returns, self._lengths, self._totals
        returns += points if resetting is None else np.where(resetting, 0, points)
        lengths += 1 if resetting is None else ~resetting
        if dropped is not None:
            totals["episodes_dropped"] += int(dropped.sum())
            totals["reward_sum"] += returns[dropped].sum().item()
            totals["steps"] += lengths[dropped].sum().item()
            returns[dropped] = lengths[dropped] = 0
        (which,) = over.nonzero()
        if len(which):
            self.recent.add(
                which, ended := returns[which], None if success is None else success[which]
            )
            totals["episodes"] += len(which)
            totals["return_sum"] += sum(ended.tolist())
            totals["length_sum"] += sum(lengths[which].tolist())
            returns[which] = lengths[which] = 0
            self.changed = True
