"""Algorithms: each is its networks and a pure update function."""

import torch

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import Algorithm, Update
from slipring.algorithms.dqn import Dqn
from slipring.algorithms.on_policy import OnPolicyAlgorithm
from slipring.algorithms.ppo import Appo, Ppo
from slipring.algorithms.sac import FlashSac, Sac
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
    "Appo",
    "Dqn",
    "FlashSac",
    "Network",
    "OnPolicyAlgorithm",
    "Ppo",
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

_BUILT_IN: dict[str, type[Algorithm]] = {
    "sac": Sac,
    "flashsac": FlashSac,
    "td3": Td3,
    "dqn": Dqn,
    "ppo": Ppo,
    "appo": Appo,
}


def default_name(actions: ActionSpec) -> str:
    """The built-in algorithm that `algo.name: auto` takes for this action space."""
    return next(name for name in ("sac", "dqn", "ppo") if _BUILT_IN[name].accepts(actions))


def algorithm_class(name: str) -> type[Algorithm]:
    return _BUILT_IN.get(name) or import_class("algo.name", name, Algorithm)


def make_algorithm(
    config: AlgoConfig, layout: ObservationLayout, actions: ActionSpec, precision: str = "fp32"
) -> Algorithm:
    """The algorithm that `config` names. Raises `ConfigError` if it cannot take these actions."""
    kind = algorithm_class(config.name)
    if not kind.accepts(actions):
        has = "Discrete" if actions.count else "a Box" if actions.parts[0].bounded else "unbounded"
        if len(actions.parts) > 1 or actions.members:
            has = f"made of {len(actions.parts)} parts"
        needs = f"needs a {'Discrete' if kind.discrete else 'bounded Box'} action space"
        cause = f"{config.name} {needs}, and this one is {has}; use {default_name(actions)}"
        raise ConfigError("algo.name", cause)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    algorithm = kind(config, layout, actions, dtype)
    if config.memory and algorithm.recurrent is None:
        raise ConfigError("algo.memory", f"{config.name} does not call use_memory()")
    return algorithm
