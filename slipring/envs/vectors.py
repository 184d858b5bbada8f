"""Vector environments, on arrays or tensors, under each of Gymnasium's autoreset modes."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from slipring.data.layout import ObservationLayout
from slipring.envs.packed import PackedObservations, to_numpy
from slipring.envs.protocol import Step

_ALL = slice(None)


class _CopyLastObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` keeps `final_obs` by reference, and a reset may then overwrite it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class Vector:
    def __init__(self, env: Any, layout: ObservationLayout, *, tensors: bool) -> None:
        self._env, self._count, self._tensors = env, int(env.num_envs), tensors
        self._leaf = layout.leaves[0]
        # Where it wants its actions as tensors; None for arrays.
        self._device: Any = None
        self._previous, self._outcome, self._following = (
            PackedObservations(layout, self._count) for _ in range(3)
        )
        self._resetting: np.ndarray | None = None
        self._inner = getattr(env, "unwrapped", env)

    def reset(self, seed: int) -> np.ndarray:
        observation = self._env.reset(seed=seed)[0]
        self._following.put(_ALL, observation)
        sample = self._leaf.pick(observation)
        if self._tensors or hasattr(sample, "detach"):
            self._device = getattr(sample, "device", "cpu")
        # Undeclared, arrays follow Gymnasium's default and tensors the GPU simulators'.
        default = AutoresetMode.NEXT_STEP if self._device is None else AutoresetMode.SAME_STEP
        declared = (getattr(self._env, "metadata", None) or {}).get("autoreset_mode", default)
        # The attribute comes first: before Gymnasium 1.4, instances shared one `metadata`.
        self._mode = AutoresetMode(getattr(self._inner, "autoreset_mode", declared))
        if self._mode is AutoresetMode.SAME_STEP and isinstance(self._inner, SyncVectorEnv):
            self._inner.envs = [_CopyLastObservation(env) for env in self._inner.envs]
        return self._following.bytes

    def step(self, actions: np.ndarray) -> Step:
        observation, *signals, info = self._env.step(self._native(actions))
        reward, terminated, truncated = (
            to_numpy(values).astype(dtype).reshape(self._count)
            for values, dtype in zip(signals, (np.float64, bool, bool), strict=True)
        )
        self._previous, self._following = self._following, self._previous
        self._following.put(_ALL, observation)
        following, ended = self._following.bytes, terminated | truncated
        resetting, self._resetting = self._resetting, None
        step = Step(following, reward, terminated, truncated, following, resetting)
        if not ended.any():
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
            options = {"reset_mask": self._native(ended.copy())}
            self._following.put(_ALL, self._env.reset(options=options)[0])
            following[~ended] = outcome[~ended]
            return step._replace(outcome=outcome)
        unknown = self._read_last_observations(info.get("final_obs"), ended)
        # A terminated row never bootstraps, so it can do with its own state as a stand-in.
        outcome[unknown] = self._previous.bytes[unknown]
        blind = unknown & ~terminated
        return step._replace(outcome=outcome, blind=blind if blind.any() else None)

    def _read_last_observations(self, final: Any, ended: np.ndarray) -> np.ndarray:
        """Put `final_obs` into the outcome. Returns where an episode ended without one."""
        if final is None:
            return ended
        outcome, following, unknown = self._outcome.bytes, self._following.bytes, ended.copy()
        if isinstance(final, Mapping) or getattr(final, "dtype", object) != object:  # noqa: E721
            self._outcome.put(_ALL, final)
            outcome[~ended] = following[~ended]
            return unknown & False
        for index in np.flatnonzero(ended).tolist():
            if final[index] is not None:
                self._outcome.put(index, final[index])
                unknown[index] = False
        if isinstance(self._inner, AsyncVectorEnv):
            # Its workers are out of `_CopyLastObservation`'s reach. An observation that changed
            # into exactly the next episode's first is taken as overwritten.
            changed = (outcome != self._previous.bytes).any(1)
            unknown |= ended & changed & (outcome == following).all(1)
        return unknown

    def _native(self, array: np.ndarray) -> Any:
        if self._device is None:
            return array
        import torch

        return torch.from_numpy(array).to(self._device)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
