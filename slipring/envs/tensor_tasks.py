"""Gymnasium's Pendulum and CartPole in pure torch, on any device: the `tensor` backend."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from slipring.mdp import ComponentEnv, Context, FieldPath, MdpComponent
from slipring.mdp.functions import alive, identity, squared_norm


class Motion(Context):
    """The context of a classic control task."""

    # `[N, S]`, after the last step and before it.
    state = FieldPath()
    previous = FieldPath()
    action = FieldPath()


class TensorPhysics:
    """The `Simulator` of a task whose step is one tensor function.

    No call reads a value, so none waits for the device.
    """

    def __init__(
        self,
        move: Callable[[Tensor, Tensor], Tensor],
        reach: tuple[float, ...],
        task: Any,
        num_envs: int,
        device: str,
    ) -> None:
        """Each state variable starts uniform within plus or minus its `reach`.

        `task` is Gymnasium's own, which has the action space and draws the first environment.
        """
        self._task, action_space = task, task.action_space
        self._move, self.reach = move, torch.tensor(reach, device=device)
        self.num_envs, self.device, self.action_space = num_envs, device, action_space
        state = torch.zeros(num_envs, len(reach), device=device)
        action = torch.zeros(num_envs, *action_space.shape, device=device)
        self.context = Motion(state=state, previous=state, action=action)
        self._generator = torch.Generator(device)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def reset(self, mask: Tensor) -> None:
        state = self.context.state
        start = torch.empty_like(state).uniform_(-1, 1, generator=self._generator) * self.reach
        self.context.state = torch.where(mask[:, None], start, state)

    def step(self, actions: Tensor) -> None:
        context = self.context
        context.previous, context.action = context.state, actions.float()
        context.state = self._move(context.previous, context.action)

    def render(self) -> Any:
        self._task.state, self._task.last_u = self.context.state[0].cpu().numpy(), None
        return self._task.render()

    def close(self) -> None:
        self._task.close()


def _template(spec: EnvSpec, kwargs: dict[str, Any]) -> tuple[Any, int | None]:
    """The Gymnasium task, which checks `kwargs` and holds the constants, and its time limit."""
    made = gymnasium.make(spec, disable_env_checker=True, **kwargs)
    assert made.spec is not None
    return made.unwrapped, made.spec.max_episode_steps


def _swing(task: Any, state: Tensor, actions: Tensor) -> Tensor:
    angle, speed = state.unbind(1)
    torque = actions[:, 0].clamp(-task.max_torque, task.max_torque)
    push = 1.5 * task.g / task.l * angle.sin() + 3 / (task.m * task.l**2) * torque
    speed = (speed + task.dt * push).clamp(-task.max_speed, task.max_speed)
    # Kept within one turn, where the cost wants it and float32 is most exact.
    angle = (angle + task.dt * speed + math.pi) % math.tau - math.pi
    return torch.stack([angle, speed], 1)


def on_circle(state: Tensor) -> Tensor:
    """Pendulum's observation: the cosine and sine of the angle, and the speed."""
    angle, speed = state.unbind(1)
    return torch.stack([angle.cos(), angle.sin(), speed], 1)


def squared_column(state: Tensor, column: int) -> Tensor:
    return state[:, column].square()


def pendulum(spec: EnvSpec, num_envs: int, kwargs: dict[str, Any], device: str) -> ComponentEnv:
    task, limit = _template(spec, kwargs)
    before = {"state": Motion.previous}
    return ComponentEnv(
        TensorPhysics(partial(_swing, task), (math.pi, 1.0), task, num_envs, device),
        observations=MdpComponent(on_circle, {"state": Motion.state}),
        rewards={
            "angle": MdpComponent(squared_column, before, {"column": 0, "weight": -1}),
            "speed": MdpComponent(squared_column, before, {"column": 1, "weight": -0.1}),
            "torque": MdpComponent(squared_norm, {"x": Motion.action}, {"weight": -0.001}),
        },
        max_episode_steps=limit,
    )


def _push(task: Any, state: Tensor, actions: Tensor) -> Tensor:
    _, speed, angle, spin = state.unbind(1)
    sin, cos, lever = angle.sin(), angle.cos(), task.polemass_length / task.total_mass
    drive = (2 * actions - 1) * (task.force_mag / task.total_mass) + lever * spin.square() * sin
    inertia = 4 / 3 * task.length - lever * cos.square()
    turn = (task.gravity * sin - drive * cos) / inertia
    return state + task.tau * torch.stack([speed, drive - lever * turn * cos, spin, turn], 1)


def toppled(state: Tensor, angle: float, distance: float) -> Tensor:
    """Where CartPole has terminated."""
    return (state[:, 2].abs() > angle) | (state[:, 0].abs() > distance)


def cartpole(spec: EnvSpec, num_envs: int, kwargs: dict[str, Any], device: str) -> ComponentEnv:
    task, limit = _template(spec, kwargs)
    limits = {"angle": task.theta_threshold_radians, "distance": task.x_threshold}
    fallen = MdpComponent(toppled, {"state": Motion.state}, limits)
    rewards = {"alive": MdpComponent(alive, {"x": Motion.state}, {"weight": 1})}
    if kwargs.get("sutton_barto_reward"):
        rewards = {"fall": fallen.with_params({"weight": -1})}
    return ComponentEnv(
        TensorPhysics(partial(_push, task), (0.05,) * 4, task, num_envs, device),
        observations=MdpComponent(identity, {"x": Motion.state}),
        rewards=rewards,
        terminations={"fallen": fallen},
        max_episode_steps=limit,
    )


TASKS = {"Pendulum-v1": pendulum, "CartPole-v1": cartpole}
