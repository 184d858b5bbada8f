"""Single Gymnasium environments, stepped in turn as one group."""

import contextlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from slipring.data.arrays import HOST, map_arrays
from slipring.data.layout import ObservationLayout
from slipring.envs.groups.games import GameTap
from slipring.envs.groups.info_means import LOG, InfoMeans
from slipring.envs.groups.packed import PackedObservations
from slipring.envs.groups.protocol import (
    SUCCESS_KEYS,
    MissingInfoError,
    Step,
    frame_rate_of,
    unpack_reset,
)


class SingleEnvGroup:
    """The `EnvGroup` of single environments, stepped in turn.

    It packs each observation as it comes, so an environment may reuse its buffer.
    """

    restarts_singly = True

    def __init__(
        self,
        envs: list[Any],
        make: Callable[[], Any],
        layout: ObservationLayout,
        scalars: InfoMeans,
        *,
        signals: Sequence[str],
    ) -> None:
        self.envs, self._make = envs, make
        self.scalars, self.frame_rate = scalars, frame_rate_of(envs[0])
        self._outcome = PackedObservations(layout, len(envs))
        self._fresh = PackedObservations(layout, len(envs))
        self._reward, self._points = np.zeros((2, len(envs)))
        self._signals = {key: np.zeros(len(envs)) for key in signals}
        self._flags = np.zeros((3, len(envs)), bool)
        self._terminated, self._truncated, self._success = self._flags
        self._infos: list[Any] = [{}] * len(envs)
        self._reads_info = bool(signals or layout.action_info or scalars.keys)
        self._taps = {i: tap for i, env in enumerate(envs) if (tap := GameTap.install(env))}

    def reset(self, seed: int) -> np.ndarray:
        for index in range(len(self.envs)):
            self._start_game(index, seed + index)
        return self._fresh.bytes

    def restart(self, which: np.ndarray, seed: int, *, rebuild: bool) -> tuple[Any, np.ndarray]:
        for index in np.flatnonzero(which).tolist():
            if rebuild:
                self._rebuild(index)
            self._start_game(index, seed + index)
        return self._fresh.bytes, which

    def _rebuild(self, index: int) -> None:
        with contextlib.suppress(Exception):
            self.envs[index].close()
        self.envs[index] = self._make()
        if tap := GameTap.install(self.envs[index]):
            self._taps[index] = tap

    def _start_game(self, index: int, seed: int) -> None:
        env = self.envs[index]
        # Some environments draw from their own spaces, which a reset does not seed.
        for offset, space in enumerate((env.observation_space, env.action_space)):
            space.seed(2**32 * (1 + offset) + seed)
        self._reset(index, seed=seed)
        if index in self._taps and not self._taps[index].take()[1]:
            # A wrapper took that for the start of the next life.
            self._rebuild(index)
            self._reset(index, seed=seed)
            self._taps[index].take()

    def _reset(self, index: int, **seed: int) -> None:
        observation, info = unpack_reset(self.envs[index].reset(**seed))
        self._fresh.put(index, observation)
        self._fresh.put_action_info(index, info)

    def step(self, actions: Any) -> Step:
        if not isinstance(actions, np.ndarray):
            actions = [map_arrays(itemgetter(index), actions) for index in range(len(self.envs))]
        put, rewards = self._outcome.put, self._reward
        self._flags[:] = False
        ended, errors, success, infos = [], {}, None, self._infos
        final: dict[str, np.ndarray] = {}
        for index, env in enumerate(self.envs):
            try:
                observation, reward, terminated, truncated, info = env.step(actions[index])
                infos[index] = info
                put(index, observation)
                # A slice takes the one-element array that many environments give as a reward.
                rewards[index : index + 1] = reward
                if self._reads_info or (info and LOG in info):
                    self._read(index, info, terminated)
            except Exception as error:
                errors[index] = error
                continue
            if terminated or truncated:
                self._terminated[index], self._truncated[index] = bool(terminated), bool(truncated)
                ended.append(index)
                if info and (said := [info[key] for key in SUCCESS_KEYS if key in info]):
                    success = self._success
                    success[index] = np.all(said[0])
                if info:
                    # A wrapper or the reset may change it.
                    infos[index] = dict(info)
                    for name, value in self.scalars.at_end(info, 1, HOST).items():
                        final.setdefault(name, np.full(len(infos), np.nan))[index : index + 1] = (
                            value
                        )
        following = outcome = self._outcome.bytes
        if ended:
            following = self._fresh.bytes
            following[:] = outcome
            for index in ended:
                try:
                    self._reset(index)
                except Exception as error:
                    errors[index] = error
        flags = self._terminated, self._truncated
        step = Step(
            outcome,
            rewards,
            *flags,
            following,
            signals=self._signals,
            success=success,
            errors=errors,
            final_info=final,
            info_of=infos.__getitem__,
        )
        return self._with_games(step) if self._taps else step

    def _with_games(self, step: Step) -> Step:
        points, over = self._points, step.over
        points[:] = step.reward
        for index, tap in self._taps.items():
            points[index : index + 1], new_game = tap.take()
            if not new_game:
                over[index] = False
        return step._replace(points=points, game_over=over)

    def _read(self, index: int, info: dict[str, Any], terminated: bool) -> None:
        self.scalars.read(info)
        # Nothing is chosen in a terminal state, so it needs no action info.
        if not terminated or self._outcome.has_action_info(info):
            self._outcome.put_action_info(index, info)
        for key, values in self._signals.items():
            if key not in info:
                raise MissingInfoError(key)
            values[index : index + 1] = info[key]

    def render(self) -> Any:
        return self.envs[0].render()

    def close(self) -> None:
        for env in self.envs:
            env.close()
