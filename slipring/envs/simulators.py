"""An adapter for GPU simulators in the style of Isaac Lab and mjlab."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from slipring.mdp.spaces import space_of

# The longest trial of a simulator that shows no episode counter.
TRIAL_STEPS = 3000
# A time-out that lasts so many steps was not followed by a reset.
STUCK_STEPS = 8


class TensorSimulator:
    """An Isaac Lab or mjlab environment as a vector that Slipring can step.

    Gives such an environment Gymnasium's spaces, bounded actions and a declared reset mode. It
    takes `num_envs`, `device`, `single_action_space.shape`, `reset(seed=)`, and a `step` that
    returns observations, reward, terminated, time-outs and extras, all as tensors. If
    `cfg.auto_reset` is false and the simulator obeys it, `reset(env_ids=)` restarts episodes.
    """

    takes_reset_mask = True

    def __init__(self, env: Any, *, action_bound: float = 1.0) -> None:
        """These simulators leave actions unbounded, so they are held to `action_bound`."""
        self._env, inner = env, getattr(env, "unwrapped", env)
        self.simulator, self.num_envs, self.device = inner, inner.num_envs, inner.device
        shape = tuple(inner.single_action_space.shape)
        self.single_action_space = spaces.Box(-action_bound, action_bound, shape, np.float32)
        # From real observations: mjlab has space classes of its own, and neither declares dtypes.
        self.single_observation_space = space_of(env.reset()[0])
        asked = getattr(getattr(inner, "cfg", None), "auto_reset", True) is False
        manual = asked and not self._resets_itself(torch.zeros(self.num_envs, *shape))
        self.autoreset_mode = AutoresetMode.DISABLED if manual else AutoresetMode.SAME_STEP

    def _resets_itself(self, actions: Tensor) -> bool:
        """Step past the end of an episode, and see. Any config takes the flag; few read it."""
        inner, actions = self.simulator, actions.to(self.device)
        if hasattr(inner, "episode_length_buf") and hasattr(inner, "max_episode_length"):
            inner.episode_length_buf[:] = inner.max_episode_length - 1
        ends: list[Tensor] = []
        time_outs: list[Tensor] = []
        for _ in range(TRIAL_STEPS):
            try:
                terminated, truncated = map(torch.as_tensor, self._env.step(actions)[2:4])
            except Exception:
                if ends and ends[-1].any():
                    # It refuses to go on without a reset.
                    return False
                raise
            ends.append((terminated | truncated).bool())
            time_outs.append(truncated.bool().clone())
            if hasattr(inner, "episode_length_buf") and ends[-1].any():
                return not torch.as_tensor(inner.episode_length_buf)[ends[-1]].any()
            if len(ends) >= STUCK_STEPS and torch.stack(time_outs[-STUCK_STEPS:]).all(0).any():
                return False
            if truncated.any() and _comes_again(time_outs):
                return True
        # A robot may fall twice in one episode, so terminations count only if nothing times out.
        return not torch.stack(time_outs).any() and _comes_again(ends)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Any:
        if options:
            return self.simulator.reset(env_ids=options["reset_mask"].nonzero()[:, 0])
        return self._env.reset(seed=seed)

    def step(self, actions: Tensor) -> Any:
        return self._env.step(actions)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()


def _comes_again(flags: list[Tensor]) -> bool:
    """Whether any environment's flag rose, fell and rose again over these steps."""
    steps = torch.stack([torch.zeros_like(flags[0]), *flags])
    return bool(((steps[1:] & ~steps[:-1]).sum(0) > 1).any())
