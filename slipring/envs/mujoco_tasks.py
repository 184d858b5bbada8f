"""Gymnasium's locomotion tasks on MuJoCo's native batch stepper: the `mujoco` backend.

Model, options, seeds and resets are those of the Gymnasium task, so the two agree step for step.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import gymnasium
import mujoco
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from torch import Tensor

from slipring.envs.mujoco_batch import MujocoBatch
from slipring.mdp import ComponentEnv, Context, FieldPath, MdpComponent
from slipring.mdp.functions import squared_norm

Range = tuple[float, float]


class Body(Context):
    """The context of a locomotion task."""

    qpos = FieldPath()
    qvel = FieldPath()
    action = FieldPath()
    # Along x, over the last step.
    speed = FieldPath()
    # `[N, bodies, 6]`, for a task that asks for them.
    contacts = FieldPath()


class Locomotion:
    """The `Simulator` of one of Gymnasium's locomotion tasks."""

    device = "cpu"

    def __init__(self, spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> None:
        made = gymnasium.make(spec, disable_env_checker=True, **kwargs)
        template: Any = made.unwrapped
        assert made.spec is not None
        defaults = {k: p.default for k, p in inspect.signature(type(template)).parameters.items()}
        self.options = SimpleNamespace(**defaults | made.spec.kwargs)
        self.limit, self.num_envs = made.spec.max_episode_steps, num_envs
        self.action_space, self._model, self._dt = (
            template.action_space,
            template.model,
            template.dt,
        )
        self._start = template.init_qpos, template.init_qvel
        self._even_noise = spec.name == "Hopper"
        # It draws the first simulation, if it was made to.
        self._template = template
        # Contact forces come from a pass that the batch does not run, over each simulation's data.
        self._feels = hasattr(self.options, "contact_force_range")
        self.physics = physics = MujocoBatch(self._model, num_envs, persistent=self._feels)
        self._x = physics.qpos[:, 0]
        if self._feels:
            self._x = physics.batch.bind("xpos")[:, self._model.body(self.options.main_body).id, 0]
        self._data = mujoco.MjData(self._model)
        self._speed, self._forces = np.zeros(num_envs), np.zeros((num_envs, self._model.nbody, 6))
        shared = {
            "qpos": physics.qpos,
            "qvel": physics.qvel,
            "speed": self._speed,
            "contacts": self._forces,
        }
        self.context = Body(
            **{name: torch.from_numpy(array) for name, array in shared.items()},
            action=torch.zeros(num_envs, self._model.nu),
        )

    def seed(self, seed: int) -> None:
        self._generators = [np.random.default_rng(seed + i) for i in range(self.num_envs)]

    def reset(self, mask: Tensor) -> None:
        rows, scale, nv = (
            np.flatnonzero(mask.numpy()),
            self.options.reset_noise_scale,
            self._model.nv,
        )
        sources = [self._generators[row] for row in rows]
        shifts = [source.uniform(-scale, scale, self._model.nq) for source in sources]
        pushes = [
            source.uniform(-scale, scale, nv)
            if self._even_noise
            else scale * source.standard_normal(nv)
            for source in sources
        ]
        self.physics.place(rows, self._start[0] + shifts, self._start[1] + pushes)
        self._forces[rows] = 0

    def step(self, actions: Tensor) -> None:
        before, self.context.action = self._x.copy(), actions.float()
        self.physics.advance(actions.numpy(), self.options.frame_skip)
        self._speed[:] = (self._x - before) / self._dt
        for row in range(self.num_envs if self._feels else 0):
            mujoco.mj_rnePostConstraint(self._model, self.physics.batch.get_data(row, self._data))
            self._forces[row] = self._data.cfrc_ext

    def render(self) -> Any:
        self._template.set_state(self.physics.qpos[0], self.physics.qvel[0])
        return self._template.render()

    def close(self) -> None:
        self._template.close()


def forward_speed(speed: Tensor) -> Tensor:
    return speed


def posture(qpos: Tensor, qvel: Tensor, hidden: int, top_speed: float | None = None) -> Tensor:
    """An observation of positions and velocities.

    Without the first `hidden` coordinates, which say where on the floor the robot is.
    """
    velocity = qvel if top_speed is None else qvel.clamp(-top_speed, top_speed)
    return torch.cat([qpos[:, hidden:], velocity], 1)


def posture_and_touch(
    qpos: Tensor, qvel: Tensor, contacts: Tensor, hidden: int, limits: Range
) -> Tensor:
    # The first body is the world.
    return torch.cat([posture(qpos, qvel, hidden), contacts[:, 1:].clamp(*limits).flatten(1)], 1)


def impact(contacts: Tensor, limits: Range) -> Tensor:
    """The squared norm of the clipped contact forces."""
    return squared_norm(contacts.clamp(*limits))


def hopping(
    qpos: Tensor, qvel: Tensor, height: Range, angle: Range, state: Range, expect: bool = True
) -> Tensor:
    """Where Hopper's health is as `expect` says."""
    parts = ((qpos[:, 1:2], height), (qpos[:, 2:3], angle), (qpos[:, 2:], state), (qvel, state))
    return torch.cat([(low < x) & (x < high) for x, (low, high) in parts], 1).all(1) == expect


def standing(qpos: Tensor, height: Range, expect: bool = True) -> Tensor:
    """Where Ant's health is as `expect` says."""
    return ((height[0] <= qpos[:, 2]) & (qpos[:, 2] <= height[1])) == expect


_STATE = {"qpos": Body.qpos, "qvel": Body.qvel}


def _task(
    robot: Locomotion,
    observation: MdpComponent,
    healthy: MdpComponent | None = None,
    **more: MdpComponent,
) -> ComponentEnv:
    """Pays for speed and for being `healthy`, and charges for control."""
    options, terminations = robot.options, {}
    rewards = {
        "forward": MdpComponent(
            forward_speed, {"speed": Body.speed}, {"weight": options.forward_reward_weight}
        ),
        "control": MdpComponent(
            squared_norm, {"x": Body.action}, {"weight": -options.ctrl_cost_weight}
        ),
    }
    if healthy:
        rewards["healthy"] = healthy.with_params({"weight": options.healthy_reward})
        if options.terminate_when_unhealthy:
            terminations["unhealthy"] = healthy.with_params({"expect": False})
    return ComponentEnv(
        robot,
        observations=observation,
        rewards=rewards | more,
        terminations=terminations,
        max_episode_steps=robot.limit,
    )


def half_cheetah(spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> ComponentEnv:
    robot = Locomotion(spec, num_envs, kwargs)
    hidden = int(robot.options.exclude_current_positions_from_observation)
    return _task(robot, MdpComponent(posture, _STATE, {"hidden": hidden}))


def hopper(spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> ComponentEnv:
    robot = Locomotion(spec, num_envs, kwargs)
    options = robot.options
    seen = {"hidden": int(options.exclude_current_positions_from_observation), "top_speed": 10.0}
    ranges = {
        "height": options.healthy_z_range,
        "angle": options.healthy_angle_range,
        "state": options.healthy_state_range,
    }
    return _task(robot, MdpComponent(posture, _STATE, seen), MdpComponent(hopping, _STATE, ranges))


def ant(spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> ComponentEnv:
    robot = Locomotion(spec, num_envs, kwargs)
    options, touch = robot.options, {"contacts": Body.contacts}
    hidden = {"hidden": 2 * options.exclude_current_positions_from_observation}
    limits = {"limits": options.contact_force_range}
    observation = MdpComponent(posture, _STATE, hidden)
    if options.include_cfrc_ext_in_observation:
        observation = MdpComponent(posture_and_touch, _STATE | touch, hidden | limits)
    healthy = MdpComponent(standing, {"qpos": Body.qpos}, {"height": options.healthy_z_range})
    contact = MdpComponent(impact, touch, limits | {"weight": -options.contact_cost_weight})
    return _task(robot, observation, healthy, contact=contact)


TASKS = {"HalfCheetah-v5": half_cheetah, "Hopper-v5": hopper, "Ant-v5": ant}
