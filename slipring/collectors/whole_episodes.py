"""Rows that wait for the end of their episode, for the discounted sums up to it."""

import itertools
from collections import deque

import numpy as np

from slipring.collectors.n_step import NStepWindows
from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.fields import Source
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step
from slipring.inference.client import Decision


class WholeEpisodes:
    """The `RowBuilder` that adds the `EPISODE_SUM` fields to the rows of `windows`.

    An environment's rows and its sums both come in the order of its steps.
    """

    def __init__(
        self, windows: NStepWindows, schema: RowSchema, num_envs: int, gamma: float, arrays: Arrays
    ) -> None:
        self._windows, self._gamma, self._arrays = windows, gamma, arrays
        fields = schema.fields_from(Source.EPISODE_SUM)
        self._keys, self._columns = (
            [f.key for f in fields],
            [schema.columns[f.name] for f in fields],
        )
        # For each environment: its episode's signals so far, the known sums, and the rows.
        self._signals: list[list[Array]] = [[] for _ in range(num_envs)]
        self._sums: list[deque[Array | None]] = [deque() for _ in range(num_envs)]
        self._rows: list[deque[Array]] = [deque() for _ in range(num_envs)]
        self._skipped = 0

    def push(self, state: Array, decision: Decision, step: Step) -> Array:
        self._observe(step)
        return self._pass_on(self._windows.push(state, decision, step))

    def drain(self, observation: Array) -> list[Array]:
        finished = [self._pass_on(rows) for rows in self._windows.drain_in_turn(observation)]
        self._skipped += sum(map(len, self._rows))
        return finished

    def take_relabelled(self) -> int:
        return 0

    def take_skipped(self) -> int:
        skipped, self._skipped = self._skipped, 0
        return skipped

    def _observe(self, step: Step) -> None:
        resetting, rowless, dropped = (
            set() if mask is None else set(np.flatnonzero(to_numpy(mask)).tolist())
            for mask in (step.resetting, step.missing_final_obs, step.dropped)
        )
        ended = to_numpy(step.terminated | step.truncated)
        for env, values in enumerate(np.stack([to_numpy(step.signal(k)) for k in self._keys], 1)):
            if env not in resetting:
                self._signals[env].append(values)
                if ended[env]:
                    backwards, self._signals[env] = reversed(self._signals[env]), []
                    sums = [*itertools.accumulate(backwards, lambda g, r: r + self._gamma * g)]
                    # A step with no last observation pays its reward, and gives no row.
                    known = sums[env in rowless :]
                    self._sums[env].extend([None] * len(known) if env in dropped else known[::-1])

    def _pass_on(self, rows: Array) -> Array:
        """Take the windows' latest rows. Returns all those whose sums are known."""
        owners = np.flatnonzero(to_numpy(self._windows.owners))
        for env, row in zip(owners, self._arrays.copy(rows), strict=True):
            self._rows[env].append(row)
        due = [
            (waiting.popleft(), known.popleft())
            for waiting, known in zip(self._rows, self._sums, strict=True)
            for _ in range(min(len(waiting), len(known)))
        ]
        ready = [(row, sums) for row, sums in due if sums is not None]
        self._skipped += len(due) - len(ready)
        if not ready:
            return rows[:0]
        finished = self._arrays.xp.stack([row for row, _ in ready])
        for column, values in zip(self._columns, np.stack([s for _, s in ready], 1), strict=True):
            self._arrays.put(column.view(finished), values)
        return finished
