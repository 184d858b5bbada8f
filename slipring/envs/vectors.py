"""Vector environments, on arrays or tensors, under each of Gymnasium's autoreset modes."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.layout import ObservationLayout
from slipring.envs.packed import PackedObservations
from slipring.envs.protocol import COST, MissingCostError, Step, frame_rate_of
from slipring.envs.scalars import Scalars

_ALL = slice(None)


class _CopyLastObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` keeps `final_obs` by reference, and a reset may then overwrite it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class Vector:
    """On a device, a `SAME_STEP` environment that gives a whole `final_obs` is never waited for.

    Under the other conventions the number of rows varies, so a count crosses to the host.
    """

    def __init__(
        self,
        env: Any,
        layout: ObservationLayout,
        scalars: Scalars,
        arrays: Arrays,
        *,
        tensors: bool,
        cost: bool,
    ) -> None:
        self._env, self._count, self._tensors = env, int(env.num_envs), tensors
        self._leaf, self.scalars, self._arrays = layout.leaves[0], scalars, arrays
        # Where it wants its actions as tensors; None for arrays.
        self._device: Any = None
        self._previous, self._outcome, self._following = (
            PackedObservations(layout, self._count, arrays) for _ in range(3)
        )
        self._signals = [arrays.zeros(self._count, kind) for kind in ("float64", "bool", "bool")]
        self._cost = arrays.zeros(self._count, "float64") if cost else None
        self._resetting: Array | None = None
        self._inner, self.frame_rate = getattr(env, "unwrapped", env), frame_rate_of(env)

    def reset(self, seed: int) -> Array:
        observation, info = self._env.reset(seed=seed)
        self._following.put(_ALL, observation)
        self._following.put_offers(_ALL, info)
        self._resetting, sample = None, self._leaf.pick(observation)
        if self._tensors or hasattr(sample, "detach"):
            self._device = getattr(sample, "device", "cpu")
        # Undeclared, arrays follow Gymnasium's default and tensors the GPU simulators'.
        default = AutoresetMode.NEXT_STEP if self._device is None else AutoresetMode.SAME_STEP
        declared = (getattr(self._env, "metadata", None) or {}).get("autoreset_mode", default)
        # The attribute comes first: before Gymnasium 1.4, instances shared one `metadata`.
        self._mode = AutoresetMode(getattr(self._inner, "autoreset_mode", declared))
        if self._mode is AutoresetMode.SAME_STEP and isinstance(self._inner, SyncVectorEnv):
            self._inner.envs = [
                env if isinstance(env, _CopyLastObservation) else _CopyLastObservation(env)
                for env in self._inner.envs
            ]
        return self._following.bytes

    def step(self, actions: Array) -> Step:
        arrays = self._arrays
        observation, *signals, info = self._env.step(self._native(actions))
        for buffer, values in zip(self._signals, signals, strict=True):
            buffer[:] = arrays.adopt(values).reshape(self._count)
        reward, terminated, truncated = self._signals
        self._previous, self._following = self._following, self._previous
        self._following.put(_ALL, observation)
        following, ended = self._following.bytes, terminated | truncated
        resetting, self._resetting = self._resetting, None
        self._read(info if isinstance(info, Mapping) else {}, ended, resetting)
        step = Step(following, reward, terminated, truncated, following, resetting, cost=self._cost)
        if not arrays.maybe(ended):
            return step
        if self._mode is AutoresetMode.NEXT_STEP:
            if "final_obs" in info:
                raise ValueError(
                    "this vector environment gives final_obs, so it resets in the same step: set "
                    "its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP"
                )
            self._resetting = ended
            return step
        outcome = self._outcome.bytes
        outcome[:] = following
        if self._mode is AutoresetMode.DISABLED:
            if ended.any():
                self._restart(ended)
            return step._replace(outcome=outcome)
        unknown = self._read_last_observations(info, ended)
        if unknown is None:
            return step._replace(outcome=outcome)
        # A terminated row never bootstraps, so it can do with its own state as a stand-in.
        arrays.put_where(outcome, unknown[:, None], self._previous.bytes)
        blind = unknown & ~terminated
        return step._replace(outcome=outcome, blind=blind if blind.any() else None)

    def _read(self, info: Mapping[str, Any], ended: Array, resetting: Array | None) -> None:
        """What the step says beside its observation. An ended step's is in `final_info`."""
        final = info.get("final_info")
        final = final if isinstance(final, Mapping) else {}
        self.scalars.read(info)
        self.scalars.read(final)
        if self._following.has_offers(info) or not self._signals[1].all():
            self._following.put_offers(_ALL, info)
        if self._cost is None:
            return
        if COST in info:
            self._cost[:] = self._arrays.adopt(info[COST]).reshape(self._count)
        elif COST not in final and (resetting is None or not resetting.all()):
            raise MissingCostError
        if COST in final:
            last = self._arrays.adopt(final[COST], "float64").reshape(self._count)
            self._arrays.put_where(self._cost, ended, last)

    def _restart(self, ended: Array) -> None:
        options = {"reset_mask": self._native(self._arrays.copy(ended))}
        observation, info = self._env.reset(options=options)
        self._following.put(_ALL, observation)
        self._following.put_offers(_ALL, info)
        self._arrays.put_where(self._following.bytes, ~ended[:, None], self._outcome.bytes)
        self.scalars.read(info)

    def _read_last_observations(self, info: Mapping[str, Any], ended: Array) -> Array | None:
        """Put `final_obs` into the outcome. Returns where an episode may have ended without one."""
        final, last_info = info.get("final_obs"), info.get("final_info", {})
        if final is None or not self._outcome.has_offers(last_info):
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
        self._outcome.put_offers(_ALL, last_info)
        self._arrays.put_where(outcome, ~ended[:, None], following)
        if isinstance(self._inner, AsyncVectorEnv):
            # Its workers are out of `_CopyLastObservation`'s reach. An observation that changed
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
        frames = self._env.render() if hasattr(self._env, "render") else None
        return frames[0] if isinstance(frames, tuple | list) else frames

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
