"""Gymnasium spaces to an observation layout and action bounds, or a refusal that names them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from slipring.configs import AlgoConfig, ConfigError
from slipring.data.layout import KeyPath, ObservationLayout, leaf_name, pack_columns, select_groups
from slipring.policies.actions import ActionBounds


def observation_layout(space: Any, algo: AlgoConfig, env_key: str) -> ObservationLayout:
    specs = dict(_leaves(space, (), env_key))
    names = [leaf_name(path) for path in specs]
    if not specs or len(set(names)) < len(names):
        raise ConfigError(env_key, f"the observation space {space} needs distinctly named leaves")

    def select(key: str, groups: tuple[str, ...] | None) -> tuple[int, ...]:
        try:
            return select_groups(list(specs), groups)
        except (KeyError, ValueError) as error:
            raise ConfigError(key, error.args[0]) from None

    return ObservationLayout(
        leaves=pack_columns(specs),
        actor=select("algo.actor_obs_groups", algo.actor_obs_groups),
        critic=select("algo.critic_obs_groups", algo.critic_obs_groups or algo.actor_obs_groups),
    )


def _leaves(
    space: Any, path: KeyPath, env_key: str
) -> Iterator[tuple[KeyPath, tuple[tuple[int, ...], str]]]:
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        for key in sorted(space.spaces):
            yield from _leaves(space[key], (*path, key), env_key)
    elif isinstance(space, spaces.Box | spaces.MultiBinary) and all(space.shape):
        dtype = np.dtype(space.dtype)
        yield path, (space.shape, "float32" if dtype == np.float64 else dtype.name)
    else:
        where = f" at {leaf_name(path)!r}" if path else ""
        raise ConfigError(
            env_key,
            f"the observation space {space}{where} is not supported; use a Box, or a Dict of them "
            "(gymnasium.wrappers.FlattenObservation turns most spaces into a Box)",
        )


def action_bounds(space: Any, env_key: str) -> ActionBounds:
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and all(space.shape)):
        raise ConfigError(
            env_key, f"the action space {space} is not supported; SAC needs a floating-point Box"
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
