"""An EnvPool task as a Stable-Baselines3 `VecEnv`."""

import envpool
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv


class EnvPoolVecEnv(VecEnv):
    """For tasks whose observation is a dictionary of vectors, which it joins."""

    def __init__(self, task, count, seed):
        self._pool = envpool.make_gymnasium(task, num_envs=count, seed=seed)
        self._keys, actions = list(self._pool.observation_space), self._pool.action_space
        size = spaces.flatdim(self._pool.observation_space)
        bounds = (bound.astype(np.float32) for bound in (actions.low, actions.high))
        super().__init__(count, spaces.Box(-np.inf, np.inf, (size,)), spaces.Box(*bounds))

    def _joined(self, observation):
        parts = [observation[key].reshape(len(observation[key]), -1) for key in self._keys]
        return np.concatenate(parts, 1, dtype=np.float32)

    def reset(self):
        return self._joined(self._pool.reset()[0])

    def step_async(self, actions):
        self._actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self._pool.step(self._actions)
        seen, ended = self._joined(observation), terminated | truncated
        infos = [{} for _ in ended]
        if len(over := np.flatnonzero(ended)):
            for env in over:
                infos[env]["terminal_observation"] = seen[env].copy()
                infos[env]["TimeLimit.truncated"] = not terminated[env]
            seen[over] = self._joined(self._pool.reset(over.astype(np.int32))[0])
        return seen, reward, ended, infos

    def close(self):
        self._pool.close()

    def get_attr(self, attr_name, indices=None):
        return [getattr(self._pool, attr_name, None)] * self.num_envs

    def set_attr(self, attr_name, value, indices=None):
        raise TypeError("EnvPool's environments have no attributes to set")

    def env_method(self, method_name, *args, indices=None, **kwargs):
        raise TypeError("EnvPool's environments have no methods to call")

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs
