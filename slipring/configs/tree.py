"""A config as nested sections or dotted keys, and the refusal of keys that do not belong."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from slipring.configs.errors import ConfigError
from slipring.configs.objects import is_plain
from slipring.configs.schema import ALGORITHMS, KEYS, SECTIONS, AlgoConfig, Config

# How alike two names must be, from 0 to 1, for one to be suggested in place of the other.
NEAR = 0.75
_UNILAB_KEYS = (
    "training.sim_carrier_device",
    "training.inference_transport",
    "env.tensor_runtime",
    "env.tensor_runtime_device",
)


def dotted_values(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """The values of a config tree by dotted key. Refuses keys that do not exist."""
    values = {}
    for section, entries in tree.items():
        if section not in SECTIONS:
            raise _unknown(str(section))
        if entries is not None and not isinstance(entries, Mapping):
            raise ConfigError(section, "expected indented `key: value` lines under this section")
        for name, value in (entries or {}).items():
            key = f"{section}.{name}"
            if key not in KEYS:
                raise _unknown(key)
            values[key] = value
    return values


def build_config(values: Mapping[str, Any]) -> Config:
    """The config with these dotted values, each checked by its rule, and defaults for the rest."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections[section][name] = KEYS[key].metadata["rule"](key, value)
    if not is_plain(sections["algo"].get("kwargs", {})):
        raise ConfigError("algo.kwargs", "may hold only numbers, text, lists and mappings")
    return Config(**{name: SECTIONS[name](**entries) for name, entries in sections.items()})


def check_keys_apply(algo: AlgoConfig) -> None:
    """Refuses a key that the built-in algorithm would ignore."""
    if algo.name not in ALGORITHMS:
        return
    unset = AlgoConfig(name=algo.name)
    for field in dataclasses.fields(algo):
        readers = field.metadata.get("only", ALGORITHMS)
        if algo.name not in readers and getattr(algo, field.name) != getattr(unset, field.name):
            others = (
                " and ".join(readers).replace(" and ", ", ", max(0, len(readers) - 2))
                or "an algorithm of your own"
            )
            raise ConfigError(f"algo.{field.name}", f"is for {others}, and this is {algo.name}")


def _unknown(key: str) -> ConfigError:
    if key in _UNILAB_KEYS:
        return ConfigError(key, "unknown key; use training.collector_tensor_device instead")
    if key in KEYS:
        section, _, name = key.partition(".")
        return ConfigError(key, f"in a file, write `{name}:` indented under `{section}:`")

    def likeness(known: str) -> tuple[float, float]:
        # The last part counts first, so that a key in the wrong section finds its home.
        last = difflib.SequenceMatcher(None, key.lower().split(".")[-1], known.split(".")[-1])
        return last.ratio(), difflib.SequenceMatcher(None, key, known).ratio()

    nearest = max([*KEYS] if "." in key else [*SECTIONS, *KEYS], key=likeness)
    if likeness(nearest)[0] < NEAR:
        return ConfigError(key, "unknown key; docs/config.md lists them all")
    return ConfigError(key, f"unknown key; the nearest valid key is {nearest}")


def is_null_default(key: str, value: Any) -> bool:
    """Whether it is null, and the same as if it were left out."""
    return value is None and KEYS[key].default != "auto"


def as_tree(config: Config, *, unset: bool = False) -> dict[str, dict[str, Any]]:
    """The config as nested dictionaries. Null defaults are left out, unless `unset`."""
    return {
        section: {
            name: value
            for name, value in vars(entries).items()
            if unset or not is_null_default(f"{section}.{name}", value)
        }
        for section, entries in vars(config).items()
    }
