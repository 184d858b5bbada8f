"""Nested observations as tensors: conversion and flattening by group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from slipring.data.layout import PLAIN_KEY, Column, Groups, KeyPath, leaf_name, select_groups

if TYPE_CHECKING:
    from tensordict import TensorDict


def dict_to_tensordict(obs: Any, device: torch.device | str | None = None) -> TensorDict:
    """A TensorDict of batch size `[num_envs]`. A lone tensor is stored under `obs`."""
    # Imported here because it takes over a second, and training does not need it.
    from tensordict import TensorDict

    leaves = _tensors(_leaves(obs))
    result = TensorDict({}, batch_size=[len(next(iter(leaves.values())))], device=device)
    for path, leaf in leaves.items():
        result.set(path, leaf)
    return result


def flatten_dict_observation(obs: Any) -> torch.Tensor:
    """Every tensor in `obs` as `[num_envs, D]`, depth first in sorted key order."""
    leaves = {path: leaf for path, leaf in _leaves(obs).items() if _is_array(leaf)}
    return flatten_leaves(list(_tensors(leaves).values()))


def flatten_observation_groups(obs: Any, groups: Groups) -> torch.Tensor:
    """The named groups as `[num_envs, D]`, in the order given. Dots select nested keys."""
    if groups is None:
        return flatten_dict_observation(obs)
    leaves = _leaves(obs)
    paths = list(leaves)
    chosen = {paths[index]: leaves[paths[index]] for index in select_groups(paths, groups)}
    return flatten_leaves(list(_tensors(chosen).values()))


def nest(leaves: Mapping[KeyPath, torch.Tensor]) -> Any:
    """Leaves by path as a TensorDict, or as the tensor itself where there is no path."""
    if () in leaves:
        return leaves[()]
    nested: dict[str, Any] = {}
    for path, leaf in leaves.items():
        node = nested
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return dict_to_tensordict(nested)


def flatten_leaves(leaves: Sequence[torch.Tensor]) -> torch.Tensor:
    """`[N, ...]` tensors side by side, as one float32 `[N, D]`."""
    columns = [leaf.reshape(leaf.shape[0], math.prod(leaf.shape[1:])).float() for leaf in leaves]
    return torch.cat(columns, dim=1)


class Leaves(dict[str, torch.Tensor]):
    """A batch of observations with an image in it: each leaf by name, in its own shape and type."""

    @property
    def shape(self) -> torch.Size:
        return next(iter(self.values())).shape[:1]


class Remembered(NamedTuple):
    """A batch of observations, with the output of a recurrent layer that has seen up to them."""

    observations: torch.Tensor | Leaves
    # `[B, memory_size]`.
    memory: torch.Tensor
    # Computes `memory` again from other weights, so that a loss can train the layer.
    recompute: Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None = None

    @property
    def shape(self) -> torch.Size:
        return self.observations.shape


def network_input(columns: Sequence[Column], leaves: Sequence[torch.Tensor]) -> Any:
    """Observations as algorithms get them: float32 `[B, D]`, or `Leaves` if one is an image."""
    if any(column.image_axis is not None for column in columns):
        return Leaves(zip((column.name for column in columns), leaves, strict=True))
    return flatten_leaves(leaves)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _leaves(obs: Any) -> dict[KeyPath, Any]:
    def walk(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        if isinstance(node, Mapping):
            for key in sorted(node.keys()):
                yield from walk(node[key], (*path, key))
        else:
            yield path, node

    if _is_array(obs):
        return {(PLAIN_KEY,): obs}
    if not isinstance(obs, Mapping):
        raise TypeError(
            f"an observation is a tensor, a mapping or a TensorDict, got {type(obs).__name__}"
        )
    return dict(walk(obs, ()))


def _tensors(leaves: Mapping[KeyPath, Any]) -> dict[KeyPath, torch.Tensor]:
    """The leaves as tensors that agree on `num_envs`, with float64 narrowed to float32."""
    if not leaves:
        raise ValueError("the observation holds no tensors")
    tensors = {}
    for path, leaf in leaves.items():
        if not _is_array(leaf):
            raise TypeError(f"observation {leaf_name(path)!r} is a {type(leaf).__name__}")
        tensor = torch.as_tensor(leaf)
        tensors[path] = tensor.float() if tensor.dtype == torch.float64 else tensor
    leading = {tensor.shape[:1] for tensor in tensors.values()}
    if len(leading) > 1 or () in leading:
        shapes = ", ".join(f"{leaf_name(path)} {list(t.shape)}" for path, t in tensors.items())
        raise ValueError(f"every observation needs the same leading num_envs axis, got {shapes}")
    return tensors
