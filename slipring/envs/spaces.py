"""Gymnasium spaces to an observation layout and actions, or a refusal that names them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from slipring.configs import ConfigError
from slipring.configs.schema import ObservationConfig
from slipring.data.layout import (
    ACTION_INFO_KEYS,
    CANDIDATES,
    UNAVAILABLE,
    Column,
    KeyPath,
    ObservationLayout,
    leaf_name,
    pack_columns,
    packed_bytes,
    select_groups,
)
from slipring.policies.actions import NO_BOUND, ActionSpec, BoxPart, DiscretePart

# Each class of a discrete observation is an input column of the networks.
MOST_CLASSES = 2**16
# The shortest side of an image, and of a board, which `algo.encoder: conv` takes failing one.
SMALLEST_IMAGE, SMALLEST_BOARD = 8, 3
# Simulators write "unbounded" as a large number: the largest integer, or in MuJoCo 1e10.
UNBOUNDED = 2**31 - 1
# What an observation may call its action mask.
MASK_LEAVES = ("action_mask", "action_masks")


def observation_layout(space: Any, algo: ObservationConfig, env_key: str) -> ObservationLayout:
    """The layout of a Gymnasium observation space.

    Leaves that no network could read, such as text, are left out unless a group names them.
    """
    _check_library(space, env_key)
    unreadable = unreadable_leaves(space)
    found = {path: leaf for path, leaf in _leaves(space, ()) if _is_array(leaf)}
    named = {*(algo.actor_obs_groups or ()), *(algo.critic_obs_groups or ())}
    for name, leaf in unreadable.items():
        if name in named or not found:
            where = f" at {name!r}" if leaf is not space else ""
            raise ConfigError(
                env_key,
                f"the observation space {leaf}{where} is not supported; use a Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Dict or Tuple of them",
            )
    names = [leaf_name(path) for path in found]
    if not found or len(set(names)) < len(names):
        raise ConfigError(env_key, f"the observation space {space} needs distinctly named leaves")

    def select(key: str, groups: tuple[str, ...] | None) -> tuple[int, ...]:
        try:
            return select_groups(list(found), groups)
        except (KeyError, ValueError) as error:
            raise ConfigError(key, error.args[0]) from None

    actor = select("algo.actor_obs_groups", algo.actor_obs_groups)
    critic = select("algo.critic_obs_groups", algo.critic_obs_groups or algo.actor_obs_groups)
    specs = {
        path: (leaf.shape, "float32" if leaf.dtype == np.float64 else leaf.dtype.name)
        for path, leaf in found.items()
    }
    spaces_read = {index: [*found.values()][index] for index in {*actor, *critic}}
    least = SMALLEST_IMAGE
    if algo.encoder == "conv" and all(_image_axis(s, least) is None for s in spaces_read.values()):
        least = SMALLEST_BOARD
    leaves = []
    for index, column in enumerate(pack_columns(specs)):
        leaf = found[column.path]
        classes = _classes(leaf, env_key, read=index in spaces_read)
        image = algo.encoder == "conv" or column.dtype == "uint8"
        axis = _image_axis(leaf, least) if image else None
        bounds = None if axis is None else _image_bounds(leaf)
        leaves.append(dataclasses.replace(column, classes=classes, image_axis=axis, bounds=bounds))
    return ObservationLayout(leaves=tuple(leaves), actor=actor, critic=critic)


def unreadable_leaves(space: Any) -> dict[str, Any]:
    """The leaves of a space that are not arrays, by name."""
    return {leaf_name(path): leaf for path, leaf in _leaves(space, ()) if not _is_array(leaf)}


def _leaves(space: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space.spaces):
        for key in sorted(space.spaces):
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, str(index)))
    else:
        yield path, space


def _is_array(space: Any) -> bool:
    arrays = spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete
    return isinstance(space, arrays) and all(space.shape or ())


def _check_library(space: Any, env_key: str) -> None:
    if type(space).__module__.startswith("gym."):
        raise ConfigError(
            env_key,
            "this environment has the old Gym API: its spaces come from `gym`. Wrap it in "
            "shimmy.GymV21CompatibilityV0(env=...), or for Gym 0.26 in GymV26CompatibilityV0",
        )


def _image_axis(space: Any, least: int) -> int | None:
    """The first of the two axes in a row that are nearest to a square, and `least` or longer."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) > 4:
        return None
    pairs = [(min(p) / max(p), min(p), i) for i, p in enumerate(itertools.pairwise(space.shape))]
    return max((pair for pair in pairs if pair[1] >= least), default=(None,))[-1]


def _image_bounds(space: Any) -> tuple[float, float]:
    """Those of its space. One that has none worth the name is left unscaled."""
    if isinstance(space, spaces.Box):
        low, high = float(space.low.min()), float(space.high.max())
        if 0 < high - low < 2**16:
            return low, high
    return 0.0, 1.0


def _choices(space: Any) -> list[tuple[int, int]]:
    """For each value of a Discrete or MultiDiscrete, its lowest class and how many there are."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return []
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return list(zip(np.ravel(space.start).tolist(), counts, strict=True))


def _classes(space: Any, env_key: str, *, read: bool) -> tuple[tuple[int, int], ...]:
    choices = _choices(space)
    if sum(count for _, count in choices) > MOST_CLASSES:
        if not read:
            return ()
        limit = f"{space} has more than the limit of {MOST_CLASSES:,} classes"
        raise ConfigError(env_key, f"{limit}; make it a Box, or leave it out of the groups")
    return tuple(choices)


def with_action_info(
    layout: ObservationLayout, count: int, shapes: Mapping[str, tuple[int, ...]], env_key: str
) -> ObservationLayout:
    """Add the action info for `count` actions that `shapes`, from an environment's `info`, holds.

    Where that has no mask, the observation's is taken.
    """
    mask_leaf = None
    for index, leaf in enumerate(layout.leaves):
        is_mask = leaf.name.rpartition(".")[2] in MASK_LEAVES and leaf.shape == (count,)
        if is_mask and ACTION_INFO_KEYS[UNAVAILABLE] not in shapes:
            mask_leaf, shapes = index, {**shapes, ACTION_INFO_KEYS[UNAVAILABLE]: leaf.shape}
    specs: dict[KeyPath, tuple[tuple[int, ...], str]] = {}
    for name, dtype, expected in ((CANDIDATES, "float32", "F"), (UNAVAILABLE, "bool", "")):
        if (shape := shapes.get(ACTION_INFO_KEYS[name])) is not None:
            if len(shape) != 1 + len(expected) or shape[0] != count or not all(shape):
                wanted = ", ".join([str(count), *expected])
                cause = (
                    f"info[{ACTION_INFO_KEYS[name]!r}] has shape {list(shape)}, expected [{wanted}]"
                )
                raise ConfigError(env_key, cause)
            specs[(name,)] = (shape, dtype)
    action_info: tuple[Column, ...] = pack_columns(specs, start=packed_bytes(layout.leaves))
    return dataclasses.replace(layout, action_info=action_info, mask_leaf=mask_leaf)


def read_actions(space: Any, env_key: str) -> ActionSpec:
    """The spec of a Gymnasium action space. Raises `ConfigError` if it has none."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space.spaces):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return ActionSpec.of({key: read_actions(member, env_key) for key, member in members})
    if not _is_array(space):
        raise ConfigError(
            env_key,
            f"the action space {space} is not supported; in a factory, map a Box or Discrete to it "
            "with a gymnasium.ActionWrapper",
        )
    if not isinstance(space, spaces.Box):
        choices = _choices(space) or [(0, 2)] * math.prod(space.shape)
        parts = tuple(DiscretePart(count=count, start=start) for start, count in choices)
        dtype = space.dtype.name if space.shape else "int64"
        return ActionSpec(parts=parts, shape=space.shape, dtype=dtype)
    ends = np.array([space.low.ravel(), space.high.ravel()], float)
    low, high = map(
        tuple, np.where(abs(ends) < UNBOUNDED, ends, np.copysign(NO_BOUND, ends)).tolist()
    )
    return ActionSpec(
        parts=(BoxPart(low=low, high=high),), shape=space.shape, dtype=space.low.dtype.name
    )
