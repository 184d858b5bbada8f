"""Small tasks that each need one thing of an algorithm: exploration, a budget, eyes, memory or
hindsight."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


class Chain(gymnasium.Env[Any, Any]):
    """A row of states: the near end pays 0.001 a step and the far end 1, for a best return of 10.

    Which action goes forwards differs by state, so dithering does not get there.
    """

    def __init__(self, length: int = 30) -> None:
        self.observation_space, self.action_space = spaces.Discrete(length), spaces.Discrete(2)
        self._forwards, self._last = np.random.default_rng(0).integers(2, size=length), length - 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = self._steps = 0
        return self._place, {}

    def step(self, action: int) -> StepResult:
        move = 1 if action == self._forwards[self._place] else -1
        self._place, self._steps = min(max(self._place + move, 0), self._last), self._steps + 1
        reward = {0: 0.001, self._last: 1.0}.get(self._place, 0.0)
        return self._place, reward, False, self._steps == self._last + 9, {}


class Cruise(gymnasium.Env[np.ndarray, np.ndarray]):
    """A task with a cost.

    Speed is the reward and its square the cost, so a budget of 0.25 allows a speed of 0.5.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-2, 2, (1,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._speed, self._steps = self.np_random.uniform(0, 1), 0
        return np.array([self._speed], np.float32), {}

    def step(self, action: np.ndarray) -> StepResult:
        self._speed += 0.2 * (float(action[0]) - self._speed) + self.np_random.uniform(-0.02, 0.02)
        self._steps += 1
        observation = np.array([self._speed], np.float32)
        return observation, self._speed, False, self._steps == 100, {"cost": self._speed**2}


class Catch(gymnasium.Env[np.ndarray, Any]):
    """Move a paddle under a falling ball, seen as a 24x24 picture: +1 for a catch, else -1."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]
    _CELLS, _PIXELS = 12, 2

    def __init__(self, render_mode: str | None = None) -> None:
        side = self._CELLS * self._PIXELS
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space, self.render_mode = spaces.Discrete(3), render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._ball, self._paddle = self.np_random.integers(self._CELLS, size=2).tolist()
        self._height = 0
        return self.render(), {}

    def step(self, action: int) -> StepResult:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), self._CELLS - 1)
        self._height += 1
        landed = self._height == self._CELLS - 1
        return self.render(), landed * (2.0 * (self._ball == self._paddle) - 1), landed, False, {}

    def render(self) -> Any:
        cells = np.zeros((self._CELLS, self._CELLS, 3), np.uint8)
        cells[self._height, self._ball, 0] = cells[-1, self._paddle, 1] = 255
        return cells.repeat(self._PIXELS, 0).repeat(self._PIXELS, 1)


class Cue(gymnasium.Env[np.ndarray, Any]):
    """A task that needs memory: a cue is shown once, and naming it after `delay` steps pays 1.

    Naming the other one pays -1, so the best that a policy without memory can expect is 0.
    """

    def __init__(self, delay: int = 6) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self._cue - 1, 0], np.float32), {}

    def step(self, action: int) -> StepResult:
        asked, self._steps = self._steps == self._delay, self._steps + 1
        observation = np.array([0, self._steps == self._delay], np.float32)
        return observation, asked * (2.0 * (action == self._cue) - 1), asked, False, {}


class BitFlip(gymnasium.Env[Any, Any]):
    """A task that needs hindsight: flip one bit a step until they match a random goal.

    Each step that does not get there pays -1, and chance almost never does.
    """

    def __init__(self, bits: int = 20) -> None:
        box, self._count = spaces.Box(0, 1, (bits,)), bits
        self.observation_space = spaces.Dict(achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self._count))
        self._steps = 0
        return {"achieved_goal": self._bits.copy(), "desired_goal": self._goal}, {}

    def step(self, action: int) -> StepResult:
        self._bits[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._bits, self._goal, {}))
        seen = {"achieved_goal": self._bits.copy(), "desired_goal": self._goal}
        return seen, reached - 1.0, reached, self._steps == self._count, {"is_success": reached}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any
    ) -> Any:
        return (achieved_goal == desired_goal).all(-1)


def without_velocities(task: str) -> gymnasium.Env[Any, Any]:
    """`CartPole-v1` or `Pendulum-v1`, observed by its positions alone."""
    env, kept = gymnasium.make(task), {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[task]
    space: Any = env.observation_space
    narrowed = spaces.Box(space.low[kept], space.high[kept])
    return gymnasium.wrappers.TransformObservation(env, lambda values: values[kept], narrowed)
