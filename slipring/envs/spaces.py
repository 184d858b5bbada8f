"""Gymnasium spaces to an observation layout and actions, or a refusal that names them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from slipring.configs import AlgoConfig, ConfigError
from slipring.data.layout import (
    CANDIDATES,
    OFFER_KEYS,
    UNAVAILABLE,
    Column,
    KeyPath,
    ObservationLayout,
    leaf_name,
    pack_columns,
    packed_bytes,
    select_groups,
)
from slipring.policies.actions import ActionBounds, ActionChoices, Actions

# Each class of a discrete observation is an input column of the networks.
MOST_CLASSES = 2**16


def observation_layout(space: Any, algo: AlgoConfig, env_key: str) -> ObservationLayout:
    found = dict(_leaves(space, (), env_key))
    names = [leaf_name(path) for path in found]
    if not found or len(set(names)) < len(names):
        raise ConfigError(env_key, f"the observation space {space} needs distinctly named leaves")

    def select(key: str, groups: tuple[str, ...] | None) -> tuple[int, ...]:
        try:
            return select_groups(list(found), groups)
        except (KeyError, ValueError) as error:
            raise ConfigError(key, error.args[0]) from None

    specs = {
        path: (leaf.shape, "float32" if leaf.dtype == np.float64 else leaf.dtype.name)
        for path, leaf in found.items()
    }
    return ObservationLayout(
        leaves=tuple(
            dataclasses.replace(column, classes=_classes(found[column.path], env_key))
            for column in pack_columns(specs)
        ),
        actor=select("algo.actor_obs_groups", algo.actor_obs_groups),
        critic=select("algo.critic_obs_groups", algo.critic_obs_groups or algo.actor_obs_groups),
    )


def _leaves(space: Any, path: KeyPath, env_key: str) -> Iterator[tuple[KeyPath, Any]]:
    arrays = spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        for key in sorted(space.spaces):
            yield from _leaves(space[key], (*path, key), env_key)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, str(index)), env_key)
    elif isinstance(space, arrays) and all(space.shape or ()):
        yield path, space
    else:
        where = f" at {leaf_name(path)!r}" if path else ""
        raise ConfigError(
            env_key,
            f"the observation space {space}{where} is not supported; use a Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of them",
        )


def _classes(space: Any, env_key: str) -> tuple[tuple[int, int], ...]:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return ()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    if sum(counts) > MOST_CLASSES:
        raise ConfigError(env_key, f"{space} has more than the limit of {MOST_CLASSES:,} classes")
    return tuple(zip(np.ravel(space.start).tolist(), counts, strict=True))


def with_offers(
    layout: ObservationLayout, count: int, shapes: Mapping[str, tuple[int, ...]], env_key: str
) -> ObservationLayout:
    """Add the offers for `count` actions that `shapes`, from an environment's `info`, holds."""
    specs: dict[KeyPath, tuple[tuple[int, ...], str]] = {}
    for name, dtype, expected in ((CANDIDATES, "float32", "F"), (UNAVAILABLE, "bool", "")):
        if (shape := shapes.get(OFFER_KEYS[name])) is not None:
            if len(shape) != 1 + len(expected) or shape[0] != count or not all(shape):
                wanted = ", ".join([str(count), *expected])
                cause = f"info[{OFFER_KEYS[name]!r}] has shape {list(shape)}, expected [{wanted}]"
                raise ConfigError(env_key, cause)
            specs[(name,)] = (shape, dtype)
    offers: tuple[Column, ...] = pack_columns(specs, start=packed_bytes(layout.leaves))
    return dataclasses.replace(layout, offers=offers)


def read_actions(space: Any, env_key: str) -> Actions:
    if isinstance(space, spaces.Discrete):
        return ActionChoices(count=int(space.n), start=int(space.start))
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and all(space.shape)):
        raise ConfigError(
            env_key,
            f"the action space {space} is not supported; use a floating-point Box or Discrete",
        )
    # Some simulators write "unbounded" as the largest float.
    if max(np.abs(space.low).max(), np.abs(space.high).max()) >= np.finfo(np.float32).max:
        raise ConfigError(
            env_key, f"the action space {space} is unbounded; give it finite low and high"
        )
    return ActionBounds(
        low=tuple(space.low.ravel().tolist()),
        high=tuple(space.high.ravel().tolist()),
        shape=space.shape,
        dtype=space.low.dtype.name,
    )
