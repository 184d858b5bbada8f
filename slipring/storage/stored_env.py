"""The environment of a run, as the run stores it and as evaluation and export build it again."""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec

from slipring.configs import ConfigError, EnvConfig
from slipring.configs.objects import Factory, is_plain
from slipring.envs.backends import find_maker
from slipring.envs.source import EnvSource, blaming
from slipring.storage.checkpoints import Checkpoint

# Holds a factory or keywords that no name or YAML leads back to.
FILE, FORMAT_VERSION = "environment.pickle", 1


def manifest_entries(source: EnvSource) -> dict[str, Any]:
    """What a manifest says of how to build the environment again.

    An id's spec is kept too, since it may have been registered by the user's script.
    """
    maker = source.maker
    plain_spec = (
        isinstance(maker, EnvSpec)
        and all(isinstance(e, str | None) for e in (maker.entry_point, maker.vector_entry_point))
        and is_plain([maker.kwargs, *(wrapper.kwargs for wrapper in maker.additional_wrappers)])
    )
    pickled = not is_plain(source.config.kwargs) or not (maker is None or plain_spec)
    return {"env_spec": maker.to_json() if plain_spec else None, "pickled": pickled}


def files_of(source: EnvSource) -> dict[str, bytes]:
    """The files, by name, that a run needs to build its environment again."""
    if not manifest_entries(source)["pickled"]:
        return {}
    content = {"maker": source.maker, "kwargs": source.config.kwargs}
    try:
        return {FILE: cloudpickle.dumps({"format_version": FORMAT_VERSION, **content})}
    except Exception as error:
        cause = f"its factory and kwargs must be picklable, to reach the collectors: {error}"
        raise ConfigError("env", cause) from error


def revived_values(
    run_dir: Path, stored: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The config values that lead to the run's environment without the script that defined it.

    An id that is not registered in this process gets its stored spec.
    """
    revived, maker = {}, stored["env_spec"] and EnvSpec.from_json(stored["env_spec"])
    if stored["pickled"]:
        with blaming(EnvConfig(id=values["env.id"], factory=values["env.factory"])):
            maker, revived["env.kwargs"] = _unpickled(run_dir)
    if isinstance(maker, EnvSpec):
        if ":" not in values["env.id"]:
            gymnasium.registry.setdefault(maker.id, maker)
    elif maker is not None:
        revived["env.factory"] = factory = Factory(values["env.factory"])
        factory.function = maker
    return revived


def _unpickled(run_dir: Path) -> tuple[Any, Any]:
    stored = pickle.loads((run_dir / FILE).read_bytes())
    return stored["maker"], stored["kwargs"]


def trained_source(run_dir: Path, checkpoint: Checkpoint) -> EnvSource:
    """What the checkpoint was trained on, without building it. On the CPU if there is no GPU."""
    manifest, config = checkpoint.manifest, checkpoint.config.env
    if not torch.cuda.is_available():
        config = dataclasses.replace(config, device="cpu")
    with blaming(config):
        if manifest["pickled"]:
            maker, kwargs = _unpickled(run_dir)
            config = dataclasses.replace(config, kwargs=kwargs)
        else:
            try:
                maker = find_maker(config)
            except gymnasium.error.Error:
                if manifest["env_spec"] is None:
                    raise
                maker = EnvSpec.from_json(manifest["env_spec"])
    return EnvSource(
        config=config,
        maker=maker,
        layout=checkpoint.schema.layout,
        actions=checkpoint.actions,
        device=config.device,
        components=manifest["components"],
        max_bad_share=checkpoint.config.training.max_bad_share,
    )
