"""An environment whose observation says where it came from, and a check of rows against it."""

import collections
import os
import signal
import sys
import time
import types

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

OBSERVATIONS = spaces.Dict(
    # `id` is (seed, episode, step). Networks see only `x`.
    id=spaces.Box(0, 2**62, (3,), np.int64),
    x=spaces.Box(0, 1, (1,), np.float32),
)
ACTIONS = spaces.Box(-1, 1, (2,), np.float32)


def episode_length(env, episode):
    return 1 + (env + 3 * episode) % 7


def ending(env, episode):
    """Terminated and truncated: each alone, and both together."""
    return [(True, False), (False, True), (True, True)][(env + episode) % 3]


def reward(env, episode, step):
    return (env % 5 + episode % 11 + step) / 16


class Counting(gymnasium.Env):
    """Hands out one buffer again and again, as some real environments do."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, step_s=0.0):
        self.step_s = step_s
        self.buffer = {"id": np.zeros(3, np.int64), "x": np.zeros(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        env, episode, _ = self.buffer["id"]
        self.buffer["id"][:] = (env, episode + 1, 0) if seed is None else (seed, 0, 0)
        self.buffer["x"][:] = 0
        return self.buffer, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.step_s:
            time.sleep(self.step_s)
        env, episode, step = self.buffer["id"].tolist()
        self.buffer["id"][2] += 1
        self.buffer["x"][:] = (step + 1) / 8
        over = step + 1 == episode_length(env, episode)
        flags = ending(env, episode) if over else (False, False)
        return self.buffer, reward(env, episode, step), *flags, {}


def vector(num_envs, mode, processes=False):
    kind = AsyncVectorEnv if processes else SyncVectorEnv
    return kind([Counting] * num_envs, autoreset_mode=AutoresetMode[mode])


class OnTensors:
    """The convention of GPU simulators: tensors, a reset in the same step, no Gymnasium base."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS

    def __init__(self, num_envs, device, final_obs=True):
        self.num_envs, self.device, self.final_obs = num_envs, device, final_obs
        self.inner = vector(num_envs, "DISABLED")

    def _tensors(self, observation):
        import torch

        return {name: torch.as_tensor(v, device=self.device) for name, v in observation.items()}

    def reset(self, seed):
        return self._tensors(self.inner.reset(seed=seed)[0]), {}

    def step(self, actions):
        import torch

        observation, *signals, _ = self.inner.step(actions.cpu().numpy())
        info = {"final_obs": self._tensors(observation)} if self.final_obs else {}
        if (ended := signals[1] | signals[2]).any():
            observation = self.inner.reset(options={"reset_mask": ended})[0]
        return self._tensors(observation), *map(torch.as_tensor, signals), info


class Lab(OnTensors):
    """Has no Gymnasium spaces, and keeps one `extras`, so an old `final_obs` stays in it."""

    single_observation_space, single_action_space = None, types.SimpleNamespace(shape=(2,))

    def __init__(self, num_envs, final_obs=False, auto_reset=True, obeys=True):
        super().__init__(num_envs, "cpu", final_obs)
        self.obeys = obeys
        self.cfg, self.extras = types.SimpleNamespace(auto_reset=auto_reset), {}

    def reset(self, *, seed=None, env_ids=None):
        if env_ids is None:
            return super().reset(seed)
        mask = np.isin(range(self.num_envs), env_ids)
        return self._tensors(self.inner.reset(options={"reset_mask": mask})[0]), self.extras

    def step(self, actions):
        if self.obeys and not self.cfg.auto_reset:
            observation, *signals, _ = self.inner.step(actions.numpy())
            return self._tensors(observation), *signals, self.extras
        *results, info = super().step(actions)
        if (results[2] | results[3]).any():
            self.extras |= info
        return *results, self.extras

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def close(self):
        self.inner.close()


def simulator(num_envs, final_obs=False, auto_reset=True, obeys=True):
    from slipring.envs.simulators import TensorSimulator

    return TensorSimulator(Lab(num_envs, final_obs, auto_reset, obeys))


def isaac(num_envs, builds, render_mode=None):
    """Starts once in a process and takes SIGTERM over. Adds its process id to `builds`."""
    assert "isaacsim" not in sys.modules, "a simulation context exists already"
    sys.modules["isaacsim"] = types.ModuleType("isaacsim")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with open(builds, "a") as file:
        print(os.getpid(), file=file)
    return simulator(num_envs, final_obs=True)


def crashing(num_envs):
    print("no Vulkan device", flush=True)
    os.abort()


def check_rows(batch, *, n_step=1, gamma=0.99, gaps=False, final_obs=True):
    """Assert that each row is right and there once. Returns the (episode, step)s of each env.

    Without `gaps`, an environment's rows are all of its steps from the first on.
    """
    seen = collections.defaultdict(list)
    columns = (batch.state["id"], batch.next_state["id"], batch.reward, batch.time_diff)
    rows = list(zip(*(c.tolist() for c in (*columns, batch.done, batch.truncated)), strict=True))
    last = {}
    for (env, episode, _), (*_, reached), *_ in rows:
        last[env] = max(last.get(env, (0, 0)), (episode, reached))

    def known_steps(env, episode):
        missing_final_obs = not final_obs and not ending(env, episode)[0]
        return episode_length(env, episode) - missing_final_obs

    for (env, episode, step), following, total, span, done, truncated in rows:
        known, terminal = known_steps(env, episode), ending(env, episode)[0]
        # Only the end of the run may cut a window short.
        cut = (episode, step + span) >= last[env] or gaps
        assert span == min(n_step, known - step) or (cut and 1 <= span <= known - step)
        assert (
            abs(total - sum(gamma**k * reward(env, episode, step + k) for k in range(span))) < 1e-5
        )
        over = step + span == known
        assert done == (over and terminal)
        if final_obs or not cut:
            assert truncated == (over and not terminal) or (not final_obs and n_step == span)
        if final_obs or not done:
            assert following == [env, episode, step + span]
        seen[env].append((episode, step))
    for env, steps in seen.items():
        assert steps == sorted(set(steps)), "a row is repeated or out of order"
        if not gaps:
            every = [(e, s) for e in range(steps[-1][0] + 1) for s in range(known_steps(env, e))]
            assert steps == every[: len(steps)], "a row is missing"
    return seen
