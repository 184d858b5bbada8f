"""Slipring: a multi-process actor/learner runtime for off-policy reinforcement learning."""

from typing import TYPE_CHECKING

from slipring.lazy import lazy_exports

if TYPE_CHECKING:
    from slipring.configs import ConfigError, RuntimeSettings
    from slipring.data import Transition, TransitionBatch
    from slipring.runtime.launch import RunFailed, launch
    from slipring.runtime.loading import load_policy, load_replay

__version__ = "0.2.0"
__all__ = [
    "ConfigError",
    "RunFailed",
    "RuntimeSettings",
    "Transition",
    "TransitionBatch",
    "launch",
    "load_policy",
    "load_replay",
]
__getattr__ = lazy_exports(
    __name__, __all__, ["configs", "runtime.launch", "data", "runtime.loading"]
)
