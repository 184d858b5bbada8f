"""The config of a launch, where that continues or copies a stored run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slipring.configs import Config, ConfigError
from slipring.configs.loader import Overrides, Source, blame, load_config, run_dir_of
from slipring.configs.objects import OBJECT_KEYS
from slipring.health.files import NotARunError, describe
from slipring.storage.config_migrations import config_values, exact_values


def load_run_config(source: Source, overrides: Overrides = (), *, resume: bool = False) -> Config:
    """The config of a launch. `source` may be a run directory, which stands for its own config.

    On a resume, a key that is not set takes the run's stored value, and not today's default.
    """
    with blame(source, overrides):
        if isinstance(source, str | os.PathLike) and _is_run(path := Path(source).expanduser()):
            inherited = _stored_values(path, whole=True) | {"training.run_dir": str(path)}
            return load_config({}, overrides, inherited)
        run_dir = run_dir_of(source, overrides) if resume else None
        if run_dir and any((path := Path(run_dir).expanduser()).glob("checkpoints/[0-9]*")):
            return load_config(source, overrides, _stored_values(path, whole=False))
        return load_config(source, overrides)


def _is_run(path: Path) -> bool:
    return os.path.isfile(path / "run_config.json") or os.path.isdir(path / "checkpoints")


def _stored_values(run_dir: Path, *, whole: bool) -> dict[str, Any]:
    """With `whole`, nothing else will say what the environment is."""
    stored = _description(run_dir)
    values = config_values(stored)
    lacks_objects = stored.get("pickled") and {*OBJECT_KEYS} - exact_values(stored).keys()
    if lacks_objects or (whole and (stored.get("pickled") or stored.get("env_spec"))):
        # Late, since it imports Gymnasium and torch.
        from slipring.storage.stored_env import revived_values

        values |= revived_values(run_dir, stored, values)
    return values


def _description(run_dir: Path) -> Mapping[str, Any]:
    """The latest launch's `run_config.json`, or if that is damaged the newest manifest."""
    try:
        return describe(run_dir)
    except NotARunError as error:
        from slipring.storage.resume import newest_checkpoint

        if (checkpoint := newest_checkpoint(run_dir)) is None:
            raise ConfigError("training.run_dir", str(error)) from None
        return checkpoint.manifest
