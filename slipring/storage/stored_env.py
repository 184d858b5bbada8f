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
from slipring.configs.objects import OBJECT_KEYS, Factory, is_plain
from slipring.envs.backends import find_maker
from slipring.envs.source import EnvSource, blaming
from slipring.storage.checkpoints import Checkpoint

# Holds a factory, keywords or wrappers that no name or YAML leads back to.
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
    pickled = not is_plain(_objects(source.config)) or not (maker is None or plain_spec)
    return {"env_spec": maker.to_json() if plain_spec else None, "pickled": pickled}


def _objects(config: EnvConfig) -> dict[str, Any]:
    """The values of `OBJECT_KEYS`, by their names in the section."""
    return {name: getattr(config, name) for name in (k.partition(".")[2] for k in OBJECT_KEYS)}


def files_of(source: EnvSource) -> dict[str, bytes]:
    """The files, by name, that a run needs to build its environment again."""
    if not manifest_entries(source)["pickled"]:
        return {}
    content = {"maker": source.maker, "objects": _objects(source.config)}
    try:
        return {FILE: cloudpickle.dumps({"format_version": FORMAT_VERSION, **content})}
    except Exception as error:
        cause = (
            f"its factory, kwargs and wrappers must be picklable, to reach the collectors: {error}"
        )
        raise ConfigError("env", cause) from error


def revived_values(
    run_dir: Path, stored: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """The config values that lead to the run's environment without the script that defined it.

    An id that is not registered in this process gets its stored spec.
    """
    revived: dict[str, Any] = {}
    maker = stored["env_spec"] and EnvSpec.from_json(stored["env_spec"])
    if stored["pickled"]:
        with blaming(EnvConfig(id=values["env.id"], factory=values["env.factory"])):
            maker, objects = _unpickled(run_dir)
        revived = {f"env.{name}": value for name, value in objects.items()}
    if isinstance(maker, EnvSpec):
        if ":" not in values["env.id"]:
            gymnasium.registry.setdefault(maker.id, maker)
    elif maker is not None:
        revived["env.factory"] = factory = Factory(values["env.factory"])
        factory.function = maker
    return revived


def _unpickled(run_dir: Path) -> tuple[Any, Any]:
    stored = pickle.loads((run_dir / FILE).read_bytes())
    return stored["maker"], stored["objects"]


def trained_source(run_dir: Path, checkpoint: Checkpoint) -> EnvSource:
    """What the checkpoint was trained on, without building it. On the CPU if there is no GPU."""
    manifest, config = checkpoint.manifest, checkpoint.config.env
    if not torch.cuda.is_available():
        config = dataclasses.replace(config, device="cpu")
    with blaming(config):
        if manifest["pickled"]:
            maker, objects = _unpickled(run_dir)
            config = dataclasses.replace(config, **objects)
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
