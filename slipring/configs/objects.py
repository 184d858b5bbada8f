"""Python values in a config that a script gives: numpy numbers, classes, functions, anything."""

import os
import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any

from omegaconf import DictConfig, ListConfig

from slipring.configs.document import MAX_DEPTH, too_deep

_SCALARS = (type(None), bool, int, float, str)
# The keys whose values may hold any Python object.
OBJECT_KEYS = ("env.kwargs", "env.eval_kwargs", "env.wrappers")


class Factory(str):
    """The name of a function that cannot be imported by it, such as a lambda, and the function."""

    function: Any


def name_of(function: Any) -> str:
    """The `module:name` of a class or function, as a `Factory` if that would not import it."""
    named = getattr(function, "func", function)
    name = f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"
    try:
        if pkgutil.resolve_name(name) is function:
            return name
    except (ValueError, AttributeError, ImportError):
        pass
    factory = Factory(name)
    factory.function = function
    return factory


def is_plain(value: Any) -> bool:
    """Whether a value comes back from YAML as it is."""
    if type(value) is dict:
        return all(is_plain(key) and is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


class Objects:
    """A store for Python objects while OmegaConf merges, since it would refuse or convert them."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    def hide(self, key: str, value: Any, depth: int = 0, *, literal: bool = False) -> Any:
        """`value` in YAML's types. Only `env.factory` and `OBJECT_KEYS` may hold others.

        A `literal` one has been interpolated already, so its text is not read as syntax again.
        """
        if depth > MAX_DEPTH:
            raise too_deep(key)
        if literal and type(value) is str and ("${" in value or value == "???"):
            return self._hold(value)
        if type(value) in _SCALARS or isinstance(value, DictConfig | ListConfig):
            return value
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            return value.item()
        inner = partial(self.hide, key, depth=depth + 1, literal=literal)
        as_it_is = ".".join(key.split(".")[:2]) in OBJECT_KEYS
        top = key in OBJECT_KEYS[:2] and depth == 0
        plain = type(value) is dict and all(type(name) in _SCALARS[1:] for name in value)
        if isinstance(value, Mapping) and (plain or top or not as_it_is):
            return {name: inner(item) for name, item in value.items()}
        if type(value) is list or (isinstance(value, tuple) and not as_it_is):
            return [inner(item) for item in value]
        if not as_it_is:
            if isinstance(value, os.PathLike):
                return os.fspath(value)
            if callable(value):
                value = name_of(value)
                if key != "env.factory":
                    return str(value)
            elif hasattr(value, "tolist"):
                return value.tolist()
        return self._hold(value)

    def _hold(self, value: Any) -> str:
        self._held[marker := f"\0{len(self._held)}"] = value
        return marker

    def restore(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.restore(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        return self._held.get(value, value) if isinstance(value, str) else value
