"""The typed config, its loader, runtime settings and placement. Imports no torch."""

from slipring.configs.errors import ConfigError
from slipring.configs.placement import InferencePlacement, resolve_inference_placement
from slipring.configs.schema import AlgoConfig, ClusterConfig, Config, EnvConfig, TrainingConfig
from slipring.configs.settings import RuntimeSettings, resolve_runtime_settings

__all__ = [
    "AlgoConfig",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "EnvConfig",
    "InferencePlacement",
    "RuntimeSettings",
    "TrainingConfig",
    "resolve_inference_placement",
    "resolve_runtime_settings",
]
