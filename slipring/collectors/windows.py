"""n-step windows: steps in, packed rows out."""

import numpy as np

from slipring.data.schema import RowSchema
from slipring.envs.protocol import Step


class Windows:
    """Every transition opens a window, which closes after `n_step` steps or with its episode.

    A window leaves `n_step - 1` steps after it opened even if it closed sooner, so each step gives
    at most one row for each environment, in order.
    """

    def __init__(self, schema: RowSchema, num_envs: int, n_step: int, gamma: float) -> None:
        self._rows = np.zeros((n_step, num_envs, schema.nbytes), np.uint8)
        self._fields = schema.views(self._rows)
        # Windows that still take rewards, and windows that will give a row.
        self._open, self._held = np.zeros((2, n_step, num_envs), bool)
        self._sums = np.zeros((n_step, num_envs))
        self._spans = np.zeros((n_step, num_envs), np.int32)
        self._discounts = gamma ** np.arange(n_step + 1)
        self._newest = -1

    def push(self, state: np.ndarray, action: np.ndarray, step: Step) -> np.ndarray:
        """Take one step from packed `state`. The rows returned last until the next call."""
        fields, length = self._fields, len(self._rows)
        newest = self._newest = (self._newest + 1) % length
        if step.blind is not None:
            # Earlier windows end at the last observation that is known.
            self._close(self._open & step.blind, state, False, True)
        self._held[newest] = True
        for unusable in (step.resetting, step.blind):
            if unusable is not None:
                self._held[newest, unusable] = False
        self._open[newest] = self._held[newest]
        fields["state"][newest], fields["action"][newest] = state, action
        self._sums[newest] = self._spans[newest] = 0

        np.add(self._sums, self._discounts[self._spans] * step.reward, self._sums, where=self._open)
        self._spans += self._open
        oldest = (newest + 1) % length
        closing = self._open & (step.terminated | step.truncated)
        closing[oldest] = self._open[oldest]
        self._close(closing, step.outcome, step.terminated, step.truncated & ~step.terminated)
        return self._emit(oldest)

    def drain(self, observation: np.ndarray) -> np.ndarray:
        """The rows still held. Open windows are cut short at packed `observation`."""
        self._close(self._open.copy(), observation, False, False)
        length = len(self._rows)
        return np.concatenate([self._emit((self._newest + 1 + k) % length) for k in range(length)])

    def _close(
        self,
        which: np.ndarray,
        next_state: np.ndarray,
        done: np.ndarray | bool,
        truncated: np.ndarray | bool,
    ) -> None:
        np.copyto(self._fields["next_state"], next_state, where=which[..., None])
        np.copyto(self._fields["done"], done, where=which)
        np.copyto(self._fields["truncated"], truncated, where=which)
        self._open[which] = False

    def _emit(self, index: int) -> np.ndarray:
        self._fields["reward"][index] = self._sums[index]
        self._fields["time_diff"][index] = self._spans[index]
        rows: np.ndarray = self._rows[index].compress(self._held[index], axis=0)
        self._held[index] = False
        return rows
