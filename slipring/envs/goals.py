"""Gymnasium's goal convention: what a step would have paid, and whether it would have ended, under
another goal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper

from slipring.data.arrays import to_numpy
from slipring.data.layout import Column, ObservationLayout
from slipring.envs.wrappers import holders_of, owns

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
# Rewards that are this close differ only by rounding.
ROUNDING = 1e-5


def goal_leaves(layout: ObservationLayout) -> list[Column]:
    """The leaves of the achieved and of the desired goal, as far as there are any."""
    return [leaf for name in (ACHIEVED, DESIRED) for leaf in layout.leaves if leaf.path == (name,)]


def _holders(env: Any) -> list[Any]:
    inner = getattr(env, "unwrapped", env)
    member = holders_of(inner.envs[0]) if isinstance(inner, SyncVectorEnv) else ()
    return [*holders_of(env), *member]


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return lambda *arguments: inner.call(name, *arguments)[0]
    return next((getattr(holder, name) for holder in _holders(env) if owns(holder, name)), None)


def hindsight_obstacle(env: Any, layout: ObservationLayout) -> str | None:
    """Why this environment's steps cannot be given other goals; None if they can."""
    leaves = goal_leaves(layout)
    if len(leaves) < 2 or leaves[0].shape != leaves[1].shape:
        return f"needs a Dict observation with {ACHIEVED} and {DESIRED}, as arrays of one shape"
    if _method(env, _REWARD) is None:
        return f"needs the environment's {_REWARD}({ACHIEVED}, {DESIRED}, info), and it has none"
    if layout.leaves.index(leaves[1]) not in layout.actor:
        return f"needs {DESIRED} among algo.actor_obs_groups"
    for holder in _holders(env):
        if owns(holder, _REWARD):
            break
        scales = isinstance(holder, gymnasium.RewardWrapper | VectorRewardWrapper)
        if scales or owns(holder, "return_rms"):
            return (
                f"takes rewards from {_REWARD}, which the wrapper {type(holder).__name__} does not "
                f"change; remove it, or give it a {_REWARD}"
            )
    return None


class GoalRules:
    """The reward and termination of steps, for any goals.

    Each method takes `[B, ...]` achieved goals and desired ones, and an array of B `info`s.
    """

    def __init__(self, envs: Callable[[], Sequence[Any]], *, tensors: bool = False) -> None:
        """`envs` gives the live environments, whose methods may want `tensors`."""
        self._envs, self._tensors = envs, tensors
        self._takes_batches: bool | None = None
        # Without `compute_terminated`: the least reward with which a success has ended an episode,
        # and the most with which an episode has gone on.
        self._ended_at, self._went_on_at = math.inf, -math.inf

    def _ask(self, method: Any, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        if self._tensors:
            import torch

            return to_numpy(method(torch.tensor(achieved), torch.tensor(desired), info))
        return method(achieved, desired, info)

    def _one_by_one(self, method: Any, *batches: np.ndarray) -> np.ndarray:
        answers = [self._ask(method, *step) for step in zip(*batches, strict=True)]
        return np.array(answers, float).reshape(len(answers))

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """The convention asks for a method that takes batches, and many that do not still run."""
        method, batches = _method(self._envs()[0], _REWARD), (achieved, desired, infos)
        if self._takes_batches:
            return np.asarray(self._ask(method, *batches), float).reshape(len(infos))
        rewards = self._one_by_one(method, *batches)
        if self._takes_batches is None and len(set(rewards.tolist())) > 1:
            try:
                together = np.asarray(self._ask(method, *batches), float).reshape(len(infos))
                self._takes_batches = np.allclose(together, rewards, ROUNDING, ROUNDING)
            except Exception:
                self._takes_batches = False
        return rewards

    def terminations(
        self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray, rewards: np.ndarray
    ) -> np.ndarray:
        """Where the goal ends the episode. `rewards` are those of these goals."""
        if method := _method(self._envs()[0], _TERMINATED):
            return self._one_by_one(method, achieved, desired, infos) != 0
        return (rewards >= self._ended_at) & (self._ended_at > self._went_on_at)

    def observe(
        self,
        desired: np.ndarray,
        infos: np.ndarray,
        rewards: np.ndarray,
        terminated: bool,
        succeeded: bool | None,
    ) -> None:
        """Learn from a real episode whether reaching the goal ends one."""
        self._went_on_at = rewards[: len(rewards) - terminated].max(initial=self._went_on_at)
        if terminated and succeeded is None:
            succeeded = rewards[-1] >= self.rewards(desired[-1:], desired[-1:], infos[-1:])[0]
        if terminated and succeeded:
            self._ended_at = min(self._ended_at, rewards[-1])
