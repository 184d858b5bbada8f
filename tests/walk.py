"""A component task: points that walk along a line, far from the origin."""

import numpy as np
import torch
from gymnasium import spaces

from slipring.mdp import ComponentEnv, Context, CostReduction, FieldPath, MdpComponent
from slipring.mdp.functions import identity, squared_norm


class Point(Context):
    position = FieldPath()


class Line(Context):
    point = FieldPath(Point)
    point_position = FieldPath()
    action = FieldPath()


class Walkers:
    action_space = spaces.Box(2, 10, (1,), np.float32)

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        position, action = torch.zeros(2, num_envs, 1, device=device)
        self.context = Line(point=Point(position=position), point_position=position, action=action)

    def seed(self, seed):
        self.start = 1000.0 + torch.arange(self.num_envs, device=self.device)[:, None]

    def reset(self, mask):
        # In place, as simulators do.
        position = self.context.point.position
        position.copy_(torch.where(mask[:, None], self.start, position))

    def step(self, actions):
        self.context.point.position += actions
        self.context.action = actions


def offset(position, origin):
    return position - origin


def beyond(position, limit):
    return position[:, 0] > limit


def first(x):
    assert x.min() > 0, "this reads a value, so it cannot be compiled"
    return x[:, 0]


def make(num_envs, device="cpu", collide=False):
    here = {"position": Line.point.position}
    observations = {
        "raw": MdpComponent(
            identity, {"x": Line.point_position if collide else Line.point.position}
        ),
        "near": MdpComponent(offset, here, {"origin": torch.tensor([1000.0])}),
    }
    effort = {
        "compute_func": "slipring.mdp.functions:squared_norm",
        "dynamic_vars": {"x": "action"},
    }
    return ComponentEnv(
        Walkers(num_envs, device),
        observations=observations,
        rewards={
            "effort": effort
            | {"static_params": {"weight": -0.5, "zero_during_grace_period": True}},
            "progress": CostReduction("near", weight=-1),
        },
        terminations={"far": MdpComponent(beyond, here, {"limit": 1010})},
        evaluations={
            "far": MdpComponent(
                first, {"x": Line.point.position}, {"threshold": 1006}, compile=False
            )
        },
        infos={"cost": MdpComponent(squared_norm, {"x": Line.action})},
        max_episode_steps=3,
        grace_steps=1,
    )
