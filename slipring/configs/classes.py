"""A class of the user's own that a config names as "module:Class"."""

import pkgutil
from typing import Any

from slipring.configs.errors import ConfigError


def import_class(key: str, name: str, parent: type) -> Any:
    """The class that the config's `key` names.

    Only a subclass of `parent` is returned, so a stored config cannot call just anything.
    """
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(key, f"cannot import {name}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise ConfigError(key, f"{name} is not a subclass of {parent.__name__}")
    return found
