"""Holds rows back until their episode has ended, to give each its `cum_reward`."""

import itertools
from collections import deque

import numpy as np

from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step


class WholeEpisodes:
    """An environment's rows and its returns both come in the order of its steps."""

    def __init__(self, schema: RowSchema, num_envs: int, gamma: float, arrays: Arrays) -> None:
        self._column, self._gamma, self._arrays = schema.columns["cum_reward"], gamma, arrays
        self._rewards: list[list[float]] = [[] for _ in range(num_envs)]
        self._returns: list[deque[float | None]] = [deque() for _ in range(num_envs)]
        self._rows: list[deque[Array]] = [deque() for _ in range(num_envs)]

        # Rows of dropped episodes, which have no return.
        self.discarded = 0

    @property
    def held(self) -> int:
        """Rows whose return is not known yet."""
        return sum(map(len, self._rows))

    def observe(self, step: Step) -> None:
        resetting, missing_final_obs, dropped = (
            set() if mask is None else set(np.flatnonzero(to_numpy(mask)).tolist())
            for mask in (step.resetting, step.missing_final_obs, step.dropped)
        )
        ended = to_numpy(step.terminated | step.truncated)
        for env, reward in enumerate(step.reward.tolist()):
            if env not in resetting:
                self._rewards[env].append(reward)
                if ended[env]:
                    rewards, self._rewards[env] = reversed(self._rewards[env]), []
                    returns = [*itertools.accumulate(rewards, lambda g, r: r + self._gamma * g)]
                    # A step with no last observation pays its reward, and gives no row.
                    known = returns[env in missing_final_obs :]
                    self._returns[env].extend(
                        [None] * len(known) if env in dropped else known[::-1]
                    )

    def pass_on(self, rows: Array, owners: Array) -> Array:
        """Take one row for each of the `owners`. Returns all those whose return is known."""
        for env, row in zip(np.flatnonzero(to_numpy(owners)), self._arrays.copy(rows), strict=True):
            self._rows[env].append(row)
        due = [
            (waiting.popleft(), known.popleft())
            for waiting, known in zip(self._rows, self._returns, strict=True)
            for _ in range(min(len(waiting), len(known)))
        ]
        ready = [(row, value) for row, value in due if value is not None]
        self.discarded += len(due) - len(ready)
        if not ready:
            return rows[:0]
        finished = self._arrays.xp.stack([row for row, _ in ready])
        self._arrays.put(self._column.view(finished), np.array([value for _, value in ready]))
        return finished
