"""Algorithms: each is its networks and a pure update function."""

import torch

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import Algorithm, Update
from slipring.algorithms.dqn import Dqn
from slipring.algorithms.sac import Sac
from slipring.algorithms.targets import follow, initial_targets, with_targets
from slipring.algorithms.td3 import Td3
from slipring.configs import AlgoConfig, ConfigError
from slipring.configs.classes import import_class
from slipring.data.fields import RowField, Source
from slipring.data.layout import ObservationLayout
from slipring.policies.actions import ActionSpec
from slipring.policies.network import Network
from slipring.policies.spec import Answer

__all__ = [
    "Adam",
    "Algorithm",
    "Answer",
    "Dqn",
    "Network",
    "RowField",
    "Sac",
    "Source",
    "Td3",
    "Update",
    "follow",
    "initial_targets",
    "make_algorithm",
    "with_targets",
]

_BUILT_IN: dict[str, type[Algorithm]] = {"sac": Sac, "td3": Td3, "dqn": Dqn}


def default_name(actions: ActionSpec) -> str:
    """The built-in algorithm that `algo.name: auto` takes for this action space."""
    return "dqn" if actions.count else "sac"


def make_algorithm(
    config: AlgoConfig, layout: ObservationLayout, actions: ActionSpec, precision: str = "fp32"
) -> Algorithm:
    """The algorithm that `config` names. Raises `ConfigError` if it cannot take these actions."""
    kind = _BUILT_IN.get(config.name) or import_class("algo.name", config.name, Algorithm)
    if not kind.accepts(actions):
        needs, has = (
            "Discrete" if kind.discrete else "Box",
            "Discrete" if actions.count else "a Box",
        )
        way_out = f"use {default_name(actions)}"
        if len(actions.parts) > 1:
            has = f"made of {len(actions.parts)} discrete parts"
            way_out = "in a factory, map a Discrete to it with a gymnasium.ActionWrapper"
        cause = f"{config.name} needs a {needs} action space, and this one is {has}; {way_out}"
        raise ConfigError("algo.name", cause)
    return kind(config, layout, actions, torch.bfloat16 if precision == "bf16" else torch.float32)
