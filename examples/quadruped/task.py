"""A four-legged robot that follows a velocity command, built from components."""

from pathlib import Path

import mujoco
import numpy as np
import torch
from gymnasium import spaces

from slipring.envs.mujoco_batch import MujocoBatch
from slipring.mdp import ComponentEnv, Context, FieldPath, MdpComponent
from slipring.mdp.functions import identity

MODEL = Path(__file__).with_name("robot.xml")
# Physics steps in one of control, which makes 20 Hz.
SUBSTEPS = 5
# Forwards in m/s, and turning in rad/s.
COMMAND_LOW, COMMAND_HIGH = (-0.5, -1.0), (1.0, 1.0)


class Sensors(Context):
    """What the robot itself can measure."""

    orientation = FieldPath()
    gyro = FieldPath()
    joint_pos = FieldPath()
    joint_vel = FieldPath()


class Scene(Context):
    sensors = FieldPath(Sensors)
    command = FieldPath()
    action = FieldPath()
    previous_action = FieldPath()
    # Only a simulation knows these.
    velocity = FieldPath()
    height = FieldPath()


class Robots:
    device = "cpu"
    action_space = spaces.Box(-0.6, 0.6, (8,), np.float32)

    def __init__(self, num_envs):
        self.num_envs, self._model = num_envs, mujoco.MjModel.from_xml_path(str(MODEL))
        self._physics, self._renderer = MujocoBatch(self._model, num_envs), None
        qpos, qvel = torch.from_numpy(self._physics.qpos), torch.from_numpy(self._physics.qvel)
        # Views of the simulations' own arrays, so they are always up to date.
        sensors = Sensors(
            orientation=qpos[:, 3:7],
            gyro=qvel[:, 3:6],
            joint_pos=qpos[:, 7:],
            joint_vel=qvel[:, 6:],
        )
        self.context = Scene(
            sensors=sensors,
            velocity=qvel[:, :3],
            height=qpos[:, 2],
            command=torch.zeros(num_envs, 2),
            action=torch.zeros(num_envs, 8),
            previous_action=torch.zeros(num_envs, 8),
        )

    def seed(self, seed):
        self._random = np.random.default_rng(seed)

    def reset(self, mask):
        rows = np.flatnonzero(mask.numpy())
        qpos = np.tile(self._model.qpos0, (len(rows), 1))
        qpos[:, 7:] = self._random.uniform(-0.1, 0.1, (len(rows), 8))
        self._physics.place(rows, qpos, np.zeros((len(rows), self._model.nv)))
        commands = self._random.uniform(COMMAND_LOW, COMMAND_HIGH, (len(rows), 2))
        self.context.command[mask] = torch.from_numpy(commands).float()
        self.context.action[mask] = 0

    def step(self, actions):
        self.context.previous_action, self.context.action = self.context.action, actions.clone()
        self._physics.advance(actions.numpy(), SUBSTEPS)

    def render(self):
        self._renderer = self._renderer or mujoco.Renderer(self._model, 360, 480)
        data = mujoco.MjData(self._model)
        data.qpos = self._physics.qpos[0]
        mujoco.mj_forward(self._model, data)
        self._renderer.update_scene(data, "follow")
        return self._renderer.render()

    def close(self):
        if self._renderer:
            self._renderer.close()


def upward(orientation):
    """The world's up, in the trunk's frame."""
    w, x, y, z = orientation.unbind(1)
    return torch.stack([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)], 1)


def heading_velocity(orientation, velocity):
    """Forwards, sideways and up."""
    w, x, y, z = orientation.unbind(1)
    yaw = torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    east, north, up = velocity.unbind(1)
    return torch.stack(
        [east * yaw.cos() + north * yaw.sin(), north * yaw.cos() - east * yaw.sin(), up], 1
    )


def joints(position, velocity, velocity_scale):
    return torch.cat([position, velocity * velocity_scale], 1)


def speed_error(orientation, velocity, command):
    forwards, sideways, _ = heading_velocity(orientation, velocity).unbind(1)
    return ((forwards - command[:, 0]).square() + sideways.square()).sqrt()


def turn_error(gyro, command):
    return (gyro[:, 2] - command[:, 1]).abs()


def follows_speed(orientation, velocity, command, tolerance):
    return 1 / (1 + (speed_error(orientation, velocity, command) / tolerance).square())


def follows_turn(gyro, command, tolerance):
    return 1 / (1 + (turn_error(gyro, command) / tolerance).square())


def jerk(action, previous):
    return (action - previous).square().sum(1)


def bounce(velocity):
    return velocity[:, 2].square()


def tilt(orientation):
    return upward(orientation)[:, :2].square().sum(1)


def fallen(orientation, height, lowest):
    return (upward(orientation)[:, 2] < 0.5) | (height < lowest)


def make(num_envs):
    pose = {"orientation": Scene.sensors.orientation}
    motion = pose | {"velocity": Scene.velocity}
    speed = motion | {"command": Scene.command}
    turn = {"gyro": Scene.sensors.gyro, "command": Scene.command}
    legs = {"position": Scene.sensors.joint_pos, "velocity": Scene.sensors.joint_vel}
    moves = {"action": Scene.action, "previous": Scene.previous_action}
    return ComponentEnv(
        Robots(num_envs),
        observations={
            "up": MdpComponent(upward, pose),
            "gyro": MdpComponent(identity, {"x": Scene.sensors.gyro}),
            "joints": MdpComponent(joints, legs, {"velocity_scale": 0.1}),
            "action": MdpComponent(identity, {"x": Scene.action}),
            "command": MdpComponent(identity, {"x": Scene.command}),
            # For the critic alone.
            "velocity": MdpComponent(heading_velocity, motion),
            "height": MdpComponent(identity, {"x": Scene.height}),
        },
        rewards={
            # As a product, neither can be bought by giving up the other.
            "speed": MdpComponent(
                follows_speed, speed, {"tolerance": 0.25, "multiplicative": True}
            ),
            "turn": MdpComponent(follows_turn, turn, {"tolerance": 0.5, "multiplicative": True}),
            "jerk": MdpComponent(jerk, moves, {"weight": -0.03, "min_value": -0.1}),
            "tilt": MdpComponent(tilt, pose, {"weight": -1.0, "min_value": -0.2}),
            # The robot is dropped at the start, which is not its fault.
            "bounce": MdpComponent(
                bounce,
                {"velocity": Scene.velocity},
                {"weight": -0.3, "min_value": -0.1, "zero_during_grace_period": True},
            ),
        },
        terminations={
            "fallen": MdpComponent(fallen, pose | {"height": Scene.height}, {"lowest": 0.05})
        },
        evaluations={
            "speed_error": MdpComponent(speed_error, speed, {"threshold": 0.3}),
            "turn_error": MdpComponent(turn_error, turn, {"threshold": 0.5}),
        },
        max_episode_steps=200,
    )
