"""Slipring: a multi-process actor/learner runtime for reinforcement learning."""

from typing import TYPE_CHECKING

from slipring.lazy import lazy_exports
from slipring.version import __version__ as __version__

if TYPE_CHECKING:
    from slipring.configs import ConfigError, RuntimeSettings
    from slipring.data import Transition, TransitionBatch
    from slipring.runtime.handle import Run, start
    from slipring.runtime.launch import RunFailed, launch
    from slipring.storage.loading import load_policy, load_replay
    from slipring.tools.evaluate_run import evaluate

__all__ = [
    "ConfigError",
    "Run",
    "RunFailed",
    "RuntimeSettings",
    "Transition",
    "TransitionBatch",
    "evaluate",
    "launch",
    "load_policy",
    "load_replay",
    "start",
]
__getattr__ = lazy_exports(
    __name__,
    __all__,
    [
        "configs",
        "runtime.launch",
        "runtime.handle",
        "data",
        "storage.loading",
        "tools.evaluate_run",
    ],
)
