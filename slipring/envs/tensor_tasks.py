"""Gymnasium's Pendulum and CartPole in pure torch, on any device: the `tensor` backend."""

import abc
import math
from typing import Any, ClassVar

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from torch import Tensor


class _TensorTask(abc.ABC):
    """`state` is `[N, S]`. A step reads no value, so it never waits for the device."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    # Each state variable starts uniform within plus or minus this.
    _start_range: ClassVar[tuple[float, ...]]

    def __init__(self, spec: EnvSpec, num_envs: int, kwargs: dict[str, Any], device: str) -> None:
        # The Gymnasium task checks `kwargs`, and holds the spaces and the physical constants.
        made = gymnasium.make(spec, disable_env_checker=True, **kwargs)
        assert made.spec is not None
        self._task: Any = made.unwrapped
        self._limit = made.spec.max_episode_steps or math.inf
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = made.observation_space
        self.single_action_space = made.action_space
        self._reach = torch.tensor(self._start_range, device=device)

    def reset(self, *, seed: int) -> tuple[Tensor, dict[str, Any]]:
        self._generator = torch.Generator(self.device).manual_seed(seed)
        self._steps = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self.state = self._start()
        return self._observe(self.state), {}

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        state, reward, terminated = self._move(self.state, actions)
        self._steps += 1
        truncated = self._steps >= self._limit
        ended = terminated | truncated
        self._steps.masked_fill_(ended, 0)
        self.state = torch.where(ended[:, None], self._start(), state)
        info = {"final_obs": self._observe(state)}
        return self._observe(self.state), reward, terminated, truncated, info

    def _start(self) -> Tensor:
        unit = self._reach.new_empty(self.num_envs, len(self._reach))
        return unit.uniform_(-1, 1, generator=self._generator) * self._reach

    def _observe(self, state: Tensor) -> Tensor:
        return state

    @abc.abstractmethod
    def _move(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward, and where the task terminates."""


class Pendulum(_TensorTask):
    _start_range = (math.pi, 1.0)

    def _observe(self, state: Tensor) -> Tensor:
        angle, speed = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), speed], 1)

    def _move(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        task, (angle, speed) = self._task, state.unbind(1)
        torque = actions[:, 0].clamp(-task.max_torque, task.max_torque)
        cost = angle.square() + 0.1 * speed.square() + 0.001 * torque.square()
        push = 1.5 * task.g / task.l * angle.sin() + 3 / (task.m * task.l**2) * torque
        speed = (speed + task.dt * push).clamp(-task.max_speed, task.max_speed)
        # Kept within one turn, where the cost wants it and float32 is most exact.
        angle = (angle + task.dt * speed + math.pi) % math.tau - math.pi
        return torch.stack([angle, speed], 1), -cost, torch.zeros_like(cost, dtype=torch.bool)


class CartPole(_TensorTask):
    _start_range = (0.05,) * 4

    def __init__(self, spec: EnvSpec, num_envs: int, kwargs: dict[str, Any], device: str) -> None:
        super().__init__(spec, num_envs, kwargs, device)
        self._pays_for_survival = not kwargs.get("sutton_barto_reward", False)

    def _move(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        task, (_, speed, angle, spin) = self._task, state.unbind(1)
        sin, cos, lever = angle.sin(), angle.cos(), task.polemass_length / task.total_mass
        drive = (2 * actions - 1) * (task.force_mag / task.total_mass) + lever * spin.square() * sin
        inertia = 4 / 3 * task.length - lever * cos.square()
        turn = (task.gravity * sin - drive * cos) / inertia
        state = state + task.tau * torch.stack([speed, drive - lever * turn * cos, spin, turn], 1)
        fallen = state[:, 2].abs() > task.theta_threshold_radians
        terminated = fallen | (state[:, 0].abs() > task.x_threshold)
        reward = torch.ones_like(speed) if self._pays_for_survival else -terminated.float()
        return state, reward, terminated


TASKS = {"Pendulum-v1": Pendulum, "CartPole-v1": CartPole}
