"""Environments of any size, for timing."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """A cheap task with `size` observed values."""

    def __init__(self, size=17, step_s=0.0, actions=6):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Box(-1, 1, (actions,), np.float32)
        self._size, self._step_s = size, step_s

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._state, self._steps = self.np_random.standard_normal(self._size, np.float32), 0
        return self._state, {}

    def step(self, action):
        if self._step_s:
            time.sleep(self._step_s)
        self._state, self._steps = 0.9 * self._state + 0.1 * action[0], self._steps + 1
        return self._state, -abs(float(self._state[0])), False, self._steps == 200, {}


def sliders(num_envs, device):
    """A tensor task with HalfCheetah's sizes: 17 values in, and 6 out."""
    from slipring.envs.tensor_tasks import Motion, TensorPhysics
    from slipring.mdp import ComponentEnv, MdpComponent
    from slipring.mdp.functions import identity, squared_norm

    def move(state, actions):
        return 0.95 * state + 0.1 * actions.repeat(1, 3)[:, :17]

    return ComponentEnv(
        TensorPhysics(move, (1.0,) * 17, Drift(), num_envs, device),
        observations=MdpComponent(identity, {"x": Motion.state}),
        rewards={"rest": MdpComponent(squared_norm, {"x": Motion.state}, {"weight": -1})},
        max_episode_steps=1000,
    )
