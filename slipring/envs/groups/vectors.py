"""Vector environments, on arrays or tensors, under each of Gymnasium's autoreset modes."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from slipring.data.arrays import Array, Arrays, map_arrays, to_numpy
from slipring.data.layout import ObservationLayout
from slipring.envs.groups.games import RecordedGames
from slipring.envs.groups.info_means import InfoMeans
from slipring.envs.groups.infos import final_info, final_observation, info_of, successes
from slipring.envs.groups.packed import PackedObservations
from slipring.envs.groups.protocol import (
    MissingInfoError,
    ProtocolError,
    Step,
    frame_rate_of,
    unpack_reset,
)
from slipring.envs.wrappers import PartialReset, VectorMember, with_mask_in_info

_ALL = slice(None)


def prepare_members(env: Any, errors: dict[int, Exception]) -> None:
    """Wrap the environments of a `SyncVectorEnv`, whose steps then leave their `errors` there."""
    if isinstance(inner := getattr(env, "unwrapped", env), SyncVectorEnv):
        members = map(with_mask_in_info, inner.envs)
        inner.envs = [VectorMember(member, index, errors) for index, member in enumerate(members)]


class VectorEnvGroup:
    """The `EnvGroup` of one vector environment.

    On a device, `SAME_STEP` with a whole `final_obs` needs no value read here. Under the other
    conventions the number of rows varies, so a count crosses to the host.
    """

    def __init__(
        self,
        env: Any,
        make: Callable[[], Any],
        layout: ObservationLayout,
        scalars: InfoMeans,
        arrays: Arrays,
        *,
        tensors: bool,
        signals: Sequence[str],
    ) -> None:
        self._make, self._count, self._tensors = make, int(env.num_envs), tensors
        self._leaf, self.scalars, self._arrays = layout.leaves[0], scalars, arrays
        # Where it wants its actions as tensors; None for arrays.
        self._device: Any = None
        self._previous, self._outcome, self._following = (
            PackedObservations(layout, self._count, arrays) for _ in range(3)
        )
        self._results = [arrays.zeros(self._count, kind) for kind in ("float64", "bool", "bool")]
        self._signals = {key: arrays.zeros(self._count, "float64") for key in signals}
        self._resetting: Array | None = None
        self._errors: dict[int, Exception] = {}
        self._adopt(env)
        self.frame_rate = frame_rate_of(env)

    def _adopt(self, env: Any) -> None:
        self._env, self._inner, self._stepped = env, getattr(env, "unwrapped", env), False
        self._games = RecordedGames.install(env)
        prepare_members(env, self._errors)
        declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        # The attribute comes first: before Gymnasium 1.4, instances shared one `metadata`.
        declared = getattr(self._inner, "autoreset_mode", declared)
        self._declared = declared and AutoresetMode(declared)
        self.restarts_singly = (
            isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv)
            or self._declared is AutoresetMode.DISABLED
            or getattr(self._inner, "takes_reset_mask", False)
        )

    @property
    def envs(self) -> list[Any]:
        return [self._env]

    def _rebuild(self) -> None:
        with contextlib.suppress(Exception):
            self.close()
        self._adopt(self._make())

    def reset(self, seed: int) -> Array:
        if self._games and self._games.has_lives and self._stepped:
            # Its wrappers would take a reset for the start of the next life.
            self._rebuild()
        observation, info = unpack_reset(self._env.reset(seed=seed))
        self._following.put(_ALL, observation)
        self._following.put_action_info(_ALL, info)
        self._resetting, sample = None, self._leaf.pick(observation)
        if self._games:
            self._games.forget(np.ones(self._count, bool))
        if self._tensors or hasattr(sample, "detach"):
            self._device = getattr(sample, "device", "cpu")
        # Undeclared, arrays follow Gymnasium's default and tensors the GPU simulators'.
        default = AutoresetMode.NEXT_STEP if self._device is None else AutoresetMode.SAME_STEP
        self._mode = self._declared or default
        return self._following.bytes

    def restart(self, which: np.ndarray, seed: int, *, rebuild: bool) -> tuple[Array, np.ndarray]:
        if rebuild:
            self._rebuild()
        if not (self.restarts_singly and self._stepped) or which.all():
            return self.reset(seed), np.ones(self._count, bool)
        mask = self._arrays.adopt(which)
        self._outcome.bytes[:] = self._following.bytes
        self._reset_some(mask)
        if self._games:
            self._games.forget(which)
        if self._resetting is not None:
            self._resetting = self._resetting & ~mask
        return self._following.bytes, which

    def step(self, actions: Array) -> Step:
        self._errors.clear()
        self._stepped = True
        observation, reward, terminated, truncated, info = self._env.step(
            map_arrays(self._native, actions)
        )
        for buffer, values in zip(self._results, (reward, terminated, truncated), strict=True):
            values = self._arrays.adopt(values)
            if math.prod(values.shape) != self._count:
                shape = f"shape {tuple(values.shape)}, but num_envs is {self._count}"
                raise ProtocolError(f"a step's reward or end flags have {shape}")
            buffer[:] = values.reshape(self._count)
        reward, terminated, truncated = self._results
        self._previous, self._following = self._following, self._previous
        self._following.put(_ALL, observation)
        following, ended = self._following.bytes, terminated | truncated
        resetting, self._resetting = self._resetting, None
        info = info if isinstance(info, Mapping) else {}
        final = final_info(info)
        self._read(info, final, ended, resetting)
        results = following, reward, terminated, truncated, following, resetting
        own_info = partial(info_of, info, final, ended)
        step = Step(*results, signals=self._signals, errors=self._errors, info_of=own_info)
        if self._games:
            step = self._games.read(step, info, final)
        elif hasattr(self._inner, "with_game"):
            step = self._inner.with_game(step, info)
        return self._end_episodes(step, info, final, ended) if self._arrays.maybe(ended) else step

    def _end_episodes(
        self, step: Step, info: Mapping[str, Any], final: Mapping[str, Any], ended: Array
    ) -> Step:
        arrays, following, last = self._arrays, step.observation, final_observation(info)
        if (success := successes(self._count, arrays, final, info)) is not None:
            step = step._replace(success=success)
        said = final if "final_info" in info else info
        said = self._inner.last_step_info() if hasattr(self._inner, "last_step_info") else said
        step = step._replace(final_info=self.scalars.at_end(said, self._count, arrays))
        if self._mode is AutoresetMode.NEXT_STEP and last is not None:
            if self._declared:
                raise ProtocolError(
                    "this vector environment gives final_obs, so it resets in the same step: set "
                    "its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
                )
            self._mode = self._declared = AutoresetMode.SAME_STEP
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
            return step
        outcome = self._outcome.bytes
        outcome[:] = following
        if self._mode is AutoresetMode.DISABLED:
            if ended.any():
                self._reset_some(ended)
            return step._replace(outcome=outcome)
        unknown = self._read_last_observations(last, final, ended)
        if unknown is None:
            return step._replace(outcome=outcome)
        # A terminated row never bootstraps, so it can do with its own state as a stand-in.
        arrays.put_where(outcome, unknown[:, None], self._previous.bytes)
        missing_final_obs = unknown & ~step.terminated
        return step._replace(
            outcome=outcome,
            missing_final_obs=missing_final_obs if missing_final_obs.any() else None,
        )

    def _read(
        self,
        info: Mapping[str, Any],
        final: Mapping[str, Any],
        ended: Array,
        resetting: Array | None,
    ) -> None:
        """What the step says beside its observation. An ended step's is in `final`."""
        self.scalars.read(info)
        self.scalars.read(final)
        if self._following.has_action_info(info) or not self._results[1].all():
            self._following.put_action_info(_ALL, info)
        for key, values in self._signals.items():
            if key in info:
                values[:] = self._arrays.adopt(info[key]).reshape(self._count)
            elif key not in final and (resetting is None or not resetting.all()):
                raise MissingInfoError(key)
            if key in final:
                last = self._arrays.adopt(final[key], "float64").reshape(self._count)
                self._arrays.put_where(values, ended, last)

    def _reset_some(self, ended: Array) -> None:
        """The others go on from the outcome."""
        options = PartialReset(self._native(self._arrays.copy(ended)))
        observation, info = self._env.reset(options=options)
        self._following.put(_ALL, observation)
        self._following.put_action_info(_ALL, info)
        self._arrays.put_where(self._following.bytes, ~ended[:, None], self._outcome.bytes)
        self.scalars.read(info)

    def _read_last_observations(
        self, final: Any, last_info: Mapping[str, Any], ended: Array
    ) -> Array | None:
        """Put `final_obs` into the outcome. Returns where an episode may have ended without one."""
        if final is None or not self._outcome.has_action_info(last_info):
            return ended
        outcome, following, unknown = self._outcome.bytes, self._following.bytes, None
        if isinstance(final, Mapping | tuple) or getattr(final, "dtype", object) != object:  # noqa: E721
            self._outcome.put(_ALL, final)
        else:
            unknown = self._arrays.copy(ended)
            for index in np.flatnonzero(to_numpy(ended)).tolist():
                if final[index] is not None:
                    self._outcome.put(index, final[index])
                    unknown[index] = False
        self._outcome.put_action_info(_ALL, last_info)
        self._arrays.put_where(outcome, ~ended[:, None], following)
        if isinstance(self._inner, AsyncVectorEnv):
            # Its workers are out of `VectorMember`'s reach. An observation that changed
            # into exactly the next episode's first is taken as overwritten.
            changed = (outcome != self._previous.bytes).any(1)
            unknown |= ended & changed & (outcome == following).all(1)
        return unknown

    def _native(self, array: Array) -> Any:
        if self._device is None:
            return to_numpy(array)
        import torch

        return torch.as_tensor(array, device=self._device)

    def render(self) -> Any:
        frames: Any = self._env.render() if hasattr(self._env, "render") else None
        return frames[0] if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else frames

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
