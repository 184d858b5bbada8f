"""Hindsight experience replay: each episode again, towards goals that it went on to reach."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from slipring.collectors.n_step import NStepWindows
from slipring.data.arrays import HOST, Array
from slipring.data.fields import REWARD, Source
from slipring.data.schema import RowSchema
from slipring.envs.goals import ROUNDING, GoalRules, goal_leaves
from slipring.envs.groups.protocol import Step
from slipring.inference.client import Decision

# An episode that lasts longer is relabelled in parts of so many steps.
LONGEST_PART = 1000


class Hindsight:
    """The `RowBuilder` that adds relabelled rows to those of `windows`, on the host.

    When an episode ends, each of its steps gets `goals_each` more rows. Each has a goal that was
    achieved in that step or a later one, and its own rewards, end and span under that goal. What
    a real reward has beyond `compute_reward`, such as a penalty for a crash, is kept.
    """

    def __init__(
        self,
        windows: NStepWindows,
        schema: RowSchema,
        num_envs: int,
        n_step: int,
        gamma: float,
        uniform: Callable[[tuple[int, ...]], Array],
        goals_each: int,
        rules: GoalRules,
    ) -> None:
        self._windows, self._schema, self._n_step, self._gamma = windows, schema, n_step, gamma
        self._uniform, self._goals_each, self._rules = uniform, goals_each, rules
        self._single_steps = NStepWindows(schema, num_envs, 1, gamma, HOST, uniform)
        self._achieved, self._desired = goal_leaves(schema.layout)
        # Each environment's steps in its episode so far: a row, and the step's `info`.
        self._episodes: list[list[tuple[np.ndarray, Mapping[str, Any]]]] = [
            [] for _ in range(num_envs)
        ]
        self._relabelled = 0

    def push(self, state: Array, decision: Decision, step: Step) -> Array:
        rows, steps = self._windows.push(state, decision, step), self._single_steps
        single = steps.push(state, decision, step).copy()
        for env, row in zip(np.flatnonzero(steps.owners).tolist(), single, strict=True):
            self._episodes[env].append((row, dict(step.info_of(env) or {})))
        added = []
        for env, ended in enumerate((step.terminated | step.truncated).tolist()):
            if (episode := self._episodes[env]) and (ended or len(episode) >= LONGEST_PART):
                self._episodes[env] = []
                succeeded = None if step.success is None else bool(step.success[env])
                added.append(self._relabel(episode, succeeded))
        self._relabelled += sum(map(len, added))
        return np.concatenate([rows, *added]) if added else rows

    def drain(self, observation: Array) -> list[Array]:
        return self._windows.drain(observation)

    def take_skipped(self) -> int:
        return 0

    def take_relabelled(self) -> int:
        relabelled, self._relabelled = self._relabelled, 0
        return relabelled

    def _view(self, rows: np.ndarray, source: Source) -> np.ndarray:
        return self._schema.columns[self._schema.fields_from(source)[0].name].view(rows)

    def _relabel(self, episode: list[tuple[np.ndarray, Any]], succeeded: bool | None) -> np.ndarray:
        real, infos = np.stack([row for row, _ in episode]), np.array([i for _, i in episode])
        rules, final = self._rules, len(real) - 1
        achieved = self._achieved.view(self._view(real, Source.NEXT_STATE))
        desired = self._desired.view(self._view(real, Source.STATE))
        paid = rules.rewards(achieved, desired, infos)
        terminated = bool(self._view(real, Source.TERMINATED)[final])
        rules.observe(desired, infos, paid, terminated, succeeded)
        # A fall or a crash ends the episode under any goal.
        ends_anyway = terminated and not rules.terminations(
            achieved[final:], desired[final:], infos[final:], paid[final:]
        )

        first = np.arange(len(real)).repeat(self._goals_each)
        later = first + (self._uniform(first.shape) * (len(real) - first)).astype(int)
        goals, rows = achieved[np.minimum(later, final)].astype(desired.dtype), real[first]
        sums = self._schema.fields_from(Source.WINDOW_SUM)
        signals = np.stack([self._schema.columns[field.name].view(real) for field in sums], 1)
        is_reward = np.array([field.key == REWARD for field in sums])
        beyond = signals - is_reward * paid[:, None]
        beyond[is_reward & np.isclose(signals, paid[:, None], ROUNDING, ROUNDING)] = 0

        totals, last = np.zeros((len(rows), len(sums))), first.copy()
        ended, live = np.zeros(len(rows), bool), np.arange(len(rows))
        for age in range(self._n_step):
            at = last[live] = first[live] + age
            step = achieved[at], goals[live], infos[at]
            rewards = rules.rewards(*step)
            totals[live] += self._gamma**age * (beyond[at] + is_reward * rewards[:, None])
            ended[live] = rules.terminations(*step, rewards) | (ends_anyway & (at == final))
            if not len(live := live[~ended[live] & (at < final)]):
                break

        self._view(rows, Source.NEXT_STATE)[:] = self._view(real, Source.NEXT_STATE)[last]
        for source in (Source.STATE, Source.NEXT_STATE):
            self._desired.view(self._view(rows, source))[:] = goals
        values = {
            Source.TERMINATED: ended,
            Source.TRUNCATED: (last == final) & ~ended,
            Source.SPAN: last - first + 1,
            Source.RELABELLED: True,
        }
        for field in self._schema.fields_from(*values):
            self._schema.columns[field.name].view(rows)[:] = values[field.source]
        for field, total in zip(sums, totals.T, strict=True):
            self._schema.columns[field.name].view(rows)[:] = total
        return rows
