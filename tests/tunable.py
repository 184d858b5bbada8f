"""Environments with a parameter, which they pay as their reward and show at a reset."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv


class Tunable(gymnasium.Env):
    observation_space, action_space = spaces.Box(-1e6, 1e6, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, level=-1.0, breaks_at=None):
        self.level, self._breaks_at, self._age = level, breaks_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._length = 0, int(self.np_random.integers(2, 9))
        return self._observe(), {"drawn": 1.0}

    def _observe(self):
        if self._age == self._breaks_at:
            raise RuntimeError("only a new environment helps")
        return np.float32([self.level])

    def step(self, action):
        self._steps, self._age = self._steps + 1, self._age + 1
        info = {"steps": self._steps, "push": float(action[0])}
        return self._observe(), self.level, self._steps == self._length, False, info


def vector(num_envs, mode="NEXT_STEP", processes=False):
    kind = AsyncVectorEnv if processes else SyncVectorEnv
    return kind([Tunable] * num_envs, autoreset_mode=AutoresetMode[mode])


def _times(x, factor):
    return 0 * x[:, 0] + factor


def components(num_envs, device):
    """Pays `pay.weight` times `pay.factor`, and ends when its state leaves a band."""
    from slipring.envs.tensor_tasks import Motion, TensorPhysics
    from slipring.mdp import ComponentEnv, MdpComponent
    from slipring.mdp.functions import identity

    state = {"x": Motion.state}
    return ComponentEnv(
        TensorPhysics(lambda x, _: x + 0.1, (1.0,), Tunable(), num_envs, device),
        observations=MdpComponent(identity, state),
        rewards={"pay": MdpComponent(_times, state, {"factor": 1.0, "weight": -1})},
        terminations={"out": MdpComponent(lambda x: x[:, 0] > 1, state)},
        max_episode_steps=100,
    )
