"""An adapter for GPU simulators in the style of Isaac Lab and mjlab."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from slipring.mdp.spaces import space_of


class TensorSimulator:
    """Gives such an environment Gymnasium's spaces, bounded actions and a declared reset mode.

    It takes `num_envs`, `device`, `single_action_space.shape`, `reset(seed=)`, and a `step` that
    returns observations, reward, terminated, time-outs and extras, all as tensors. With
    `cfg.auto_reset` false, ended environments are reset with `reset(env_ids=)`.
    """

    def __init__(self, env: Any, *, action_bound: float = 1.0) -> None:
        """These simulators leave actions unbounded, so they are held to `action_bound`."""
        self._env, inner = env, getattr(env, "unwrapped", env)
        self._inner, self.num_envs, self.device = inner, inner.num_envs, inner.device
        manual = getattr(getattr(inner, "cfg", None), "auto_reset", True) is False
        self.autoreset_mode = AutoresetMode.DISABLED if manual else AutoresetMode.SAME_STEP
        shape = tuple(inner.single_action_space.shape)
        self.single_action_space = spaces.Box(-action_bound, action_bound, shape, np.float32)
        # From real observations: mjlab has space classes of its own, and neither declares dtypes.
        self.single_observation_space = space_of(env.reset()[0])

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Any:
        if options:
            return self._inner.reset(env_ids=options["reset_mask"].nonzero()[:, 0])
        return self._env.reset(seed=seed)

    def step(self, actions: torch.Tensor) -> Any:
        return self._env.step(actions)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
