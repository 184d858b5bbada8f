"""The boundary that all an environment gives must pass, in training, evaluation and `doctor`.

A step that raises or is not finite is bad: its episode is dropped, and its environment is reset, or
rebuilt if that does not help. What breaks the environment's own spaces is a `ProtocolError`.
"""

import bdb
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.layout import ObservationLayout
from slipring.envs.groups.protocol import EnvGroup, OldApiError, ProtocolError, Step
from slipring.envs.groups.value_checks import ValueChecks, bad_rows
from slipring.policies.actions import ActionSpec

# The share of bad steps is judged over at least so many steps of each environment.
SHARE_STEPS = 400
# Tries at starting an episode: two resets, and then new environments.
RESETS, TRIES = 2, 5
# How long one of a vector that resets only as a whole may take to end a dropped episode itself.
MOST_IDLE_STEPS = 1000
_OLD_API = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword .*'(seed|options)'")
_log = logging.getLogger(__name__)


class BadStepsError(RuntimeError):
    """More steps were bad than the run allows."""


class BadStep(NamedTuple):
    """A step that raised an error or was not finite."""

    # The environment's place in its group, and what was wrong.
    row: int
    cause: str
    error: Exception | None
    # What it gave, by name. Observations are packed.
    values: dict[str, np.ndarray]


class CheckedGroup:
    """An `EnvGroup` whose steps are finite, and whose live states can be acted in."""

    def __init__(
        self,
        group: EnvGroup,
        size: int,
        layout: ObservationLayout,
        actions: ActionSpec,
        arrays: Arrays,
        *,
        signals: Sequence[str],
        max_bad_share: float,
        can_rebuild: bool,
        first_env: int,
        on_bad_step: Callable[[BadStep], None],
    ) -> None:
        self._group, self._size, self._arrays = group, size, arrays
        self._share, self._can_rebuild = max_bad_share, can_rebuild
        self._first_env, self._on_bad_step = first_env, on_bad_step
        self._checks, self._nbytes = ValueChecks(layout, actions, arrays), layout.nbytes
        self._signals = {key: f"info[{key!r}]" for key in signals}
        self.scalars, self.frame_rate = group.scalars, group.frame_rate
        # Steps of the group so far, and the one at which each environment was last restarted.
        self._steps, self._restarted_at = 0, np.full(size, -2)
        # Bad steps beyond the allowed share, as of a step.
        self._excess, self._excess_at = 0.0, 0
        # Environments that play a dropped episode out, and the step since which there are any.
        self._idle: np.ndarray | None = None
        self._idle_since = 0

    @property
    def envs(self) -> Sequence[Any]:
        return self._group.envs

    def reset(self, seed: int) -> Array:
        self._seeds, self._idle = np.random.default_rng(seed), None
        observations = self._arrays.zeros((self._size, self._nbytes), "uint8")
        error, causes = None, {"its reset": np.ones(self._size, bool)}
        try:
            observations[:] = self._group.reset(seed)
            causes = self._checks.bad_leaves(observations)
        except Exception as raised:
            error = _survivable(raised)
        if (bad := _union(causes, self._size)).any():
            self._count(causes, error, {"reset": observations})
            self._restart(observations, bad)
        self._checks.insist(observations, np.ones(self._size, bool), self._first_env)
        return observations

    def step(self, actions: Array) -> Step:
        self._steps += 1
        try:
            step = self._group.step(actions)
        except Exception as error:
            rows = self._arrays.zeros((self._size, self._nbytes), "uint8")
            reward = self._arrays.zeros(self._size, "float64")
            errors = dict.fromkeys(range(self._size), error)
            never, signals = reward != 0, dict.fromkeys(self._signals, reward)
            step = Step(rows, reward, never, never, rows, signals=signals, errors=errors)
        if step.errors or self._idle is not None or not self._checks.passes(step):
            return self._mend(step)
        return step

    def _mend(self, step: Step) -> Step:
        """The slow path, on the host."""
        size, checks, nobody = self._size, self._checks, np.zeros(self._size, bool)
        terminated, truncated, over = map(to_numpy, (step.terminated, step.truncated, step.over))
        resetting, missing_final_obs = (
            nobody if m is None else to_numpy(m) for m in (step.resetting, step.missing_final_obs)
        )
        ended, idle = terminated | truncated, nobody if self._idle is None else self._idle
        errors = {index: _survivable(error) for index, error in (step.errors or {}).items()}
        raised = np.isin(range(size), list(errors))
        # Those that show the start of an episode, and those whose next step is their reset.
        begun = resetting | (ended & (step.observation is not step.outcome))
        waiting = ended & ~begun

        numbers = {"reward": step.reward, "the game's reward": step.points}
        numbers |= {name: step.signals[key] for key, name in self._signals.items()}
        numbers = {name: values for name, values in numbers.items() if values is not None}
        causes = checks.bad_leaves(step.outcome)
        causes |= {name: bad_rows(to_numpy(values)) for name, values in numbers.items()}
        lost = (_union(causes, size) | (raised & ~ended)) & ~resetting & ~idle
        starts = checks.bad_leaves(step.observation)
        unplayable = _union(starts, size) | raised
        bad = lost | (unplayable & (~idle | begun)) | raised
        if bad.any():
            causes = (
                {"": raised} if errors else {k: v | starts.get(k, False) for k, v in causes.items()}
            )
            seen = {"next_state": step.outcome, "reset": step.observation, **numbers}
            self._count(
                {k: v & bad for k, v in causes.items()}, errors.get(min(errors, default=0)), seen
            )

        outcome, observation = map(self._arrays.copy, (step.outcome, step.observation))
        numbers = {name: self._arrays.copy(values) for name, values in numbers.items()}
        terminated, truncated, over, resetting = (
            mask.copy() for mask in (terminated, truncated, over, resetting)
        )
        stuck = (bad | idle) & (unplayable | ~begun)
        if self._idle is None:
            self._idle_since = self._steps
        overdue = stuck.all() or self._steps - self._idle_since > MOST_IDLE_STEPS
        restarted, self._idle = nobody, None
        if stuck.any() and (self._group.restarts_singly or errors or overdue):
            restarted = self._restart(observation, stuck)
        elif stuck.any():
            self._idle = stuck
            checks.blank(observation, self._arrays.adopt(stuck))
        checks.insist(observation, restarted | ~(waiting | stuck), self._first_env)

        resetting |= idle
        cut = lost | (restarted & ~ended & ~resetting)
        dropped = cut | (restarted & ended & ~over & ~idle)
        for values in numbers.values():
            self._arrays.put_where(values, self._arrays.adopt(lost | resetting), 0)

        def mask(values: np.ndarray) -> Array | None:
            return self._arrays.adopt(values) if values.any() else None

        return Step(
            outcome=outcome,
            reward=numbers["reward"],
            terminated=self._arrays.adopt(terminated & ~lost & ~idle),
            truncated=self._arrays.adopt((truncated | cut) & ~idle),
            observation=observation,
            resetting=mask(resetting),
            missing_final_obs=mask((missing_final_obs | lost) & ~idle),
            signals={key: numbers[name] for key, name in self._signals.items()},
            points=numbers.get("the game's reward"),
            game_over=self._arrays.adopt(over & ~dropped & ~idle),
            success=step.success,
            dropped=mask(dropped),
            final_info=step.final_info,
            info_of=step.info_of,
        )

    def _count(
        self, causes: dict[str, np.ndarray], error: Exception | None, seen: dict[str, Array]
    ) -> None:
        """Tell of the first of these bad steps. Raises once they are more than their share."""
        what, rows = next((name, rows) for name, rows in causes.items() if rows.any())
        index = int(rows.argmax())
        fault = f"it raised {type(error).__name__}: {error}" if error else f"{what} is not finite"
        cause = f"environment {self._first_env + index}: {fault}"
        values = {name: to_numpy(array)[index] for name, array in seen.items()}
        self._on_bad_step(BadStep(index, cause, error, values))
        allowed = self._share * self._size
        self._excess = max(0.0, self._excess - allowed * (self._steps - self._excess_at))
        self._excess, self._excess_at = self._excess + _union(causes, self._size).sum(), self._steps
        if self._excess > allowed * SHARE_STEPS:
            limit = f"training.max_bad_share={self._share:g}"
            raise BadStepsError(f"more steps are bad than {limit} allows; {cause}") from error

    def _restart(self, observations: Array, which: np.ndarray) -> np.ndarray:
        """Start episodes in `which` or more, into `observations`. Returns where it did."""
        # One that fails in its first step after a reset needs more than another.
        first = RESETS if (self._restarted_at[which] == self._steps - 1).any() else 0
        restarted, error = np.zeros(self._size, bool), None
        for attempt in range(first, first + TRIES):
            seed, rebuild = int(self._seeds.integers(2**30)), attempt >= RESETS
            try:
                fresh, rows = self._group.restart(
                    which, seed, rebuild=rebuild and self._can_rebuild
                )
            except Exception as raised:
                error = _survivable(raised)
                _log.warning("A restart failed", exc_info=error)
                continue
            self._arrays.put_where(observations, self._arrays.adopt(rows)[:, None], fresh)
            restarted |= rows
            which = rows & _union(self._checks.bad_leaves(observations), self._size)
            if not which.any():
                self._restarted_at[restarted] = self._steps
                return restarted
        cause = f"environment {self._first_env + which.argmax()} starts no episode in {TRIES} tries"
        fault = f"{type(error).__name__}: {error}" if error else "its observation is not finite"
        raise RuntimeError(f"{cause}: {fault}") from error

    def render(self) -> Any:
        return self._group.render()

    def close(self) -> None:
        self._group.close()


def _union(masks: dict[str, np.ndarray], size: int) -> np.ndarray:
    return np.any([np.zeros(size, bool), *masks.values()], 0)


def _survivable(error: Exception) -> Exception:
    """Returns `error` if a restart may cure it, and else raises it."""
    if isinstance(error, ProtocolError | MemoryError | bdb.BdbQuit):
        raise error
    if isinstance(error, TypeError | ValueError) and _OLD_API.search(str(error)):
        sign = "its reset() takes no seed" if "reset" in str(error) else "step() gives four values"
        raise OldApiError(sign) from error
    return error
