"""A config as a run stores it."""

import os
import re
from typing import Any

import yaml

from slipring.configs.objects import OBJECT_KEYS, is_plain
from slipring.configs.schema import Config
from slipring.configs.tree import as_tree, dotted_values


def as_json(config: Config) -> dict[str, Any]:
    """A config as JSON, with every key.

    Other objects are described, in words that do not change between runs.
    """
    return _described(as_tree(config, unset=True))


def _described(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, str):
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def exact_kwargs(config: Config) -> str:
    """The keyword arguments that are plain data, as YAML, which unlike JSON keeps a key's type."""
    values = dotted_values(as_tree(config))
    found = {key: values[key] for key in (*OBJECT_KEYS, "algo.kwargs")}
    return yaml.safe_dump({k: v for k, v in found.items() if is_plain(v)}, sort_keys=False)
