"""A file, a preset or an object, plus dotted overrides, to a checked `Config`."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from slipring.configs.document import MAX_DEPTH, parse_document, read_document
from slipring.configs.errors import ConfigError
from slipring.configs.objects import Objects
from slipring.configs.preset_files import PRESETS, preset_names
from slipring.configs.schema import KEYS, SECTIONS, Config
from slipring.configs.settings import SETTING_KEYS, check_setting
from slipring.configs.tree import as_tree, build_config, dotted_values, is_null_default

Source = str | os.PathLike[str] | Config | Mapping[Any, Any]
# `key=value` strings, or values by dotted key or by section.
Overrides = Sequence[str] | Mapping[str, Any]

# Interpolations can multiply one another's size.
MAX_INTERPOLATIONS = 20
_ENV_NAMES = ("env.id", "env.factory")


@contextlib.contextmanager
def blame(source: Source, overrides: Overrides) -> Iterator[None]:
    """Make each `ConfigError` raised inside name the file or the override at fault."""
    try:
        yield
    except ConfigError as error:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "config"
        keys = {str(override).partition("=")[0].strip() for override in overrides}
        error.source = f"{name} (override)" if error.key in keys else name
        raise


def load_config(
    source: Source, overrides: Overrides = (), inherited: Mapping[str, Any] | None = None
) -> Config:
    """The checked config. Raises `ConfigError`, naming the source, the key and the cause.

    Keys that neither `source` nor `overrides` sets take the `inherited` value, by dotted key, or
    else their default.
    """
    with blame(source, overrides):
        values = _values(source, overrides, inherited or {})
        name = KEYS["algo.name"].metadata["rule"]("algo.name", values["algo.name"])
        for key in SETTING_KEYS:
            check_setting(values, key, name)
        config = build_config(values)
        if config.env.id is None and config.env.factory is None:
            raise ConfigError("env.id", "missing; set env.id or env.factory")
        if config.env.id is not None and config.env.factory is not None:
            raise ConfigError("env.factory", "env.id is set too; make one of them null")
        return config


def run_dir_of(source: Source, overrides: Overrides) -> str | None:
    """The config's `training.run_dir`, even if the rest is incomplete."""
    with blame(source, overrides):
        value = _values(source, overrides, {})[key := "training.run_dir"]
        return KEYS[key].metadata["rule"](key, value)


def _values(source: Source, overrides: Overrides, inherited: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(overrides, str):
        raise TypeError("overrides is a list of 'key=value' strings or a dict, not one string")
    try:
        return _merge(inherited, _read(source), list(_pairs(overrides)))
    except OmegaConfBaseException as error:
        raise ConfigError(error.full_key or None, str(error).splitlines()[0]) from None


def _read(source: Source) -> Any:
    if isinstance(source, Config):
        return as_tree(source)
    if isinstance(source, DictConfig):
        if OmegaConf.get_type(source) is Config:
            return _read(OmegaConf.to_object(source))  # type: ignore[arg-type]
        return OmegaConf.to_container(source, resolve=True)
    if isinstance(source, Mapping):
        return source
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path) and str(source) in preset_names():
        path = PRESETS / f"{source}.yaml"
    if not os.path.exists(path):
        presets = ", ".join(preset_names())
        raise ConfigError(None, f"no such file or preset; the presets are {presets}")
    return read_document(path)


def _merge(
    inherited: Mapping[str, Any], tree: Any, overrides: Sequence[tuple[str, Any]]
) -> dict[str, Any]:
    """Dotted values: the defaults, then each argument in turn, interpolated."""
    if tree is not None and not isinstance(tree, Mapping):
        raise ConfigError(None, "expected the sections env, algo, training and cluster")
    merged, objects = OmegaConf.create({section: {} for section in SECTIONS}), Objects()
    given = dotted_values(tree or {})
    if any(given.get(key) or dict(overrides).get(key) for key in _ENV_NAMES):
        inherited = {key: value for key, value in inherited.items() if key not in _ENV_NAMES}
    values = dotted_values(as_tree(Config())) | {"training.run_dir": None}
    values |= {key: value for key, value in inherited.items() if not is_null_default(key, value)}
    values = {key: objects.hide(key, value, literal=True) for key, value in values.items()}
    values |= {key: objects.hide(key, value) for key, value in given.items()}
    for key, value in values.items():
        OmegaConf.update(merged, key, value)
    for key, value in overrides:
        OmegaConf.update(merged, key, objects.hide(key, value), merge=_is(key, "open"))
    if repr(OmegaConf.to_container(merged)).count("${") > MAX_INTERPOLATIONS:
        raise ConfigError(None, f"holds more than the limit of {MAX_INTERPOLATIONS} interpolations")
    resolved = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    values = dotted_values(objects.restore(resolved))
    # What `auto` meant for a run stays as it was.
    return values | {
        key: value
        for key, value in inherited.items()
        if key.startswith("algo.") and str(values.get(key)).lower() == "auto"
    }


def _pairs(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if not isinstance(overrides, Mapping):
        yield from map(_parse_override, overrides)
        return
    for key, value in overrides.items():
        if key in SECTIONS:
            yield from dotted_values({key: value}).items()
        else:
            _check_key(str(key), value)
            yield key, value


def _check_key(key: str, value: Any) -> None:
    section, _, name = key.partition(".")
    if not _is(".".join(key.split(".")[:2]), "open"):
        dotted_values({section: {name: None} if name else value})


def _is(key: str, trait: str) -> bool:
    return key in KEYS and trait in KEYS[key].metadata


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not re.fullmatch(rf"[\w-]+(\.[\w-]+){{0,{MAX_DEPTH - 1}}}", key):
        raise ConfigError(key, f"an override is section.key=value, at most {MAX_DEPTH} levels deep")
    _check_key(key, text)
    # A path may hold `#` or `: `, or look like a number, so only quotes make it YAML.
    if _is(key, "path") and text[:1] not in ("", "'", '"'):
        return key, text
    return key, parse_document(text, key)
