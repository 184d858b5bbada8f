"""Small real environments: those with an odd space, and those that misbehave on purpose."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.counting import Counting

SPACES = {
    "unit": spaces.Box(-1, 1, (1,), np.float32),
    "offset": spaces.Box(2, 10, (1,), np.float32),
    "double": spaces.Box(np.array([0.1, -0.7]), np.array([0.3, 1e-3]), dtype=np.float64),
    "matrix": spaces.Box(-3, 5, (2, 3), np.float32),
    "far": spaces.Box(999, 1001, (3,), np.float32),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "discrete": spaces.Discrete(3),
    "buttons": spaces.MultiBinary(3),
    "text": spaces.Text(5),
    "everything": spaces.Dict(
        camera=spaces.Box(0, 255, (9, 12, 3), np.uint8),
        dials=spaces.MultiDiscrete([2, 3], start=[5, -1]),
        pair=spaces.Tuple([spaces.Discrete(4, start=1), spaces.Box(-1, 1, (2,), np.float32)]),
        switches=spaces.MultiBinary(2),
    ),
    "mixed": spaces.Dict(
        pixels=spaces.Box(0, 255, (5, 3), np.uint8),
        robot=spaces.Dict(
            qpos=spaces.Box(-1, 1, (2,), np.float64), qvel=spaces.Box(-1, 1, (), np.float32)
        ),
    ),
}


class Echo(gymnasium.Env):
    """Random observations, the action's mean as the reward, and a time limit."""

    def __init__(self, observations="unit", actions="unit", limit=5, constant=None):
        self.observation_space, self.action_space = SPACES[observations], SPACES[actions]
        self.limit, self.constant = limit, constant

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        return self.observation_space.sample() if self.constant is None else np.zeros(1, np.float32)

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        reward = float(np.mean(action)) if self.constant is None else self.constant
        return self._observe(), reward, False, self.steps == self.limit, {}


class Unseen(Echo):
    def __init__(self, render_mode=None):
        super().__init__()

    def render(self):
        raise OSError("no display")


class Ramp(gymnasium.Env):
    """Every byte value in turn, beside a float that says which it should be."""

    observation_space, action_space = SPACES["mixed"], SPACES["unit"]

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self._observe(), {}

    def _observe(self):
        pixels = ((np.arange(15) + self.count) % 256).astype(np.uint8).reshape(5, 3)
        return {"pixels": pixels, "robot": {"qpos": np.full(2, 0.1), "qvel": self.count / 512}}

    def step(self, action):
        self.count += 1
        return self._observe(), 0.0, False, False, {}


class Shop(gymnasium.Env):
    """Each step offers up to four goods, and pays the worth of the one that is taken.

    The observation is the step and a die, which the offer follows from. Actions start at 10.
    """

    observation_space = spaces.Box(0, 9, (2,), np.float32)
    action_space = spaces.Discrete(4, start=10)

    def __init__(self, features=True):
        self.features = features

    @staticmethod
    def offer(die):
        goods = (np.arange(4) + int(die)) % 4
        return (goods <= die // 2).astype(np.int8), np.float32([goods / 4, goods % 2]).T

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(1, 6)
        return self._observe()

    def _observe(self):
        die = self.np_random.integers(8)
        self.mask, self.goods = self.offer(die)
        info = {"action_mask": self.mask, "cost": die / 8, "log": {"die": die, "note": "text"}}
        return np.float32([self.steps, die]), info | {
            "action_features": self.goods
        } if self.features else info

    def step(self, action):
        assert self.action_space.contains(action) and self.mask[action - 10], "a masked action"
        reward, self.steps = float(self.goods[action - 10, 0]), self.steps + 1
        observation, info = self._observe()
        over = self.steps == self.length
        return observation, reward, over and self.length % 2 == 0, over, info


def shops(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv(
        [Shop] * num_envs, autoreset_mode=gymnasium.vector.AutoresetMode[mode]
    )


class ShopsOnDevice(gymnasium.vector.VectorWrapper):
    """Says that it is on `device`, so that its collector works there."""

    def __init__(self, num_envs, device):
        super().__init__(shops(num_envs, "SAME_STEP"))
        self.env.device = device


def tensor_pendulum(num_envs, device):
    from slipring.envs.tensor_tasks import pendulum

    return pendulum(gymnasium.spec("Pendulum-v1"), num_envs, {"max_episode_steps": 5}, device)


class Uneven(Echo):
    """Episodes of 1 step or of 100, by the seed, that pay 1 a step."""

    def reset(self, *, seed=None, options=None):
        self.limit, self.constant = self.limit if seed is None else [1, 100][seed % 2], 1.0
        return super().reset(seed=seed)


class Faulty(Counting):
    """After `at` steps, commits the first of `faults` that no environment has claimed.

    Claims are files in the folder `claims`. Without it, every environment commits the first.
    """

    def __init__(self, faults=(), at=20, claims=None, build_s=0.0, step_s=0.0):
        super().__init__(step_s)
        self.faults, self.left, self.claims = faults, at, claims
        if multiprocessing.parent_process():
            time.sleep(build_s)

    def _slow_reset(self, **keys):
        while not Path(self.claims, "go on").exists():
            time.sleep(0.05)
        return super().reset(**keys)

    def _claim(self):
        for index, fault in enumerate(self.faults):
            try:
                if self.claims:
                    with Path(self.claims, f"fault-{index}").open("x") as file:
                        file.write(str(time.time()))
            except FileExistsError:
                continue
            return fault
        return None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        match self._claim() if self.left == 0 else None:
            case "raise":
                raise RuntimeError("the gearbox jammed \x1b[2J")
            case "quit":
                sys.exit("the gearbox jammed \x1b[2J")
            case "slow reset":
                self.reset = self._slow_reset
            case "hang":
                time.sleep(3600)
            case "exit":
                os._exit(0)
            case "nan reward":
                reward = np.nan
            case "die in mid-write":
                from slipring.ipc.ingress import IngressWriter

                IngressWriter._advance = _die
            case "die in mid-save":
                from slipring.storage import checkpoints

                checkpoints.sync = lambda *paths: paths[-1].name == "draft" and _die()
        return observation, reward, *rest


class Detaching(Echo):
    """Starts a helper with no parent, session or variables of ours, and notes its process id."""

    def __init__(self, folder):
        super().__init__()
        script = f"/bin/sleep 600 & : >{folder}/$!"
        subprocess.run(["/bin/sh", "-c", script], start_new_session=True, env={}, check=True)


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
