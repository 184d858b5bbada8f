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
from slipring.data.layout import ObservationLayout
from slipring.policies.actions import ActionChoices, Actions
from slipring.policies.network import Network

__all__ = [
    "Adam",
    "Algorithm",
    "Dqn",
    "Network",
    "Sac",
    "Td3",
    "Update",
    "follow",
    "initial_targets",
    "make_algorithm",
    "with_targets",
]

_BUILT_IN: dict[str, type[Algorithm]] = {"sac": Sac, "td3": Td3, "dqn": Dqn}


def default_name(actions: Actions) -> str:
    return "dqn" if isinstance(actions, ActionChoices) else "sac"


def make_algorithm(
    config: AlgoConfig, layout: ObservationLayout, actions: Actions, precision: str = "fp32"
) -> Algorithm:
    kind = _BUILT_IN.get(config.name) or import_class("algo.name", config.name, Algorithm)
    if kind.discrete != isinstance(actions, ActionChoices):
        needs, has = ("Discrete", "a Box") if kind.discrete else ("Box", "Discrete")
        raise ConfigError(
            "algo.name",
            f"{config.name} needs a {needs} action space, and this one is {has}; "
            f"use {default_name(actions)}",
        )
    return kind(config, layout, actions, torch.bfloat16 if precision == "bf16" else torch.float32)
