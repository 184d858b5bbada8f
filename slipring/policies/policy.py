"""A trained actor, as users and evaluation call it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.data.arrays import arrays_on
from slipring.data.layout import CANDIDATES, UNAVAILABLE, Column, ObservationLayout
from slipring.data.observations import flatten_leaves
from slipring.policies.actions import ActionBounds, Actions


class Policy:
    """On the CPU: raw batched observations in, the environment's actions out."""

    def __init__(
        self,
        act: Callable[..., Tensor],
        weights: Mapping[str, Tensor],
        layout: ObservationLayout,
        actions: Actions,
        noise_size: int = 0,
    ) -> None:
        self._act, self._weights, self._noise_size = act, weights, noise_size
        self.leaves = [layout.leaves[index] for index in layout.actor]
        self.action_info, self.actions = layout.action_info, actions
        self.mask_leaf = None if layout.mask_leaf is None else layout.leaves[layout.mask_leaf]
        self._to_env = actions.mapping(arrays_on("cpu:0"))

    def __call__(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        action_features: Any = None,
    ) -> Any:
        """Arrays give an array, and tensors a tensor on their device.

        A dictionary needs only the groups that the actor sees. `action_mask` and
        `action_features` are those of `info`, where the environment has them.
        """
        given = [_pick(leaf, observations) for leaf in self.leaves]
        pairs = zip(self.leaves, given, strict=True)
        leaves = [_batch(f"observation {leaf.name!r}", leaf, value) for leaf, value in pairs]
        if self.mask_leaf and action_mask is None:
            action_mask = _pick(self.mask_leaf, observations)
        offered = {
            UNAVAILABLE: ("action_mask", action_mask),
            CANDIDATES: ("action_features", action_features),
        }
        action_info = {}
        for column in self.action_info:
            name, value = offered.pop(column.name)
            if value is None:
                raise TypeError(f"this policy needs {name}=, as the environment's info gives it")
            value = _batch(name, column, value)
            action_info[column.name] = value == 0 if column.name == UNAVAILABLE else value.float()
        if extra := [name for name, value in offered.values() if value is not None]:
            raise TypeError(f"this policy was trained without {extra[0]}")
        noise = None if deterministic else torch.randn(len(leaves[0]), self._noise_size)
        with torch.no_grad():
            actions = self.decide(leaves, action_info, noise)
        return actions.to(given[0].device) if torch.is_tensor(given[0]) else actions.numpy()

    def decide(
        self,
        leaves: Sequence[Tensor],
        action_info: Mapping[str, Tensor],
        noise: Tensor | None = None,
    ) -> Tensor:
        """From the actor's leaves to the environment's actions, as one traceable function."""
        return self._to_env(self._act(self._weights, flatten_leaves(leaves), noise, **action_info))

    def in_float32(self) -> "Policy":
        """This policy, with float32 actions where the space has float64."""
        policy = copy.copy(self)
        if isinstance(self.actions, ActionBounds):
            policy._to_env = self.actions.in_float32().mapping(arrays_on("cpu:0"))
        return policy

    def on_packed(self, packed: np.ndarray) -> np.ndarray:
        """The best guesses for packed observations."""
        rows = torch.from_numpy(packed)
        action_info = {column.name: column.view(rows) for column in self.action_info}
        with torch.no_grad():
            return self.decide([leaf.view(rows) for leaf in self.leaves], action_info).numpy()


def _pick(leaf: Column, observations: Any) -> Any:
    if leaf.path and not isinstance(observations, Mapping | tuple | list):
        raise TypeError(f"this policy takes a dictionary that holds {leaf.name!r}")
    try:
        return leaf.pick(observations)
    except (KeyError, IndexError, ValueError):
        raise KeyError(f"the observations lack {leaf.name!r}, which the policy reads") from None


def _batch(name: str, column: Column, value: Any) -> Tensor:
    tensor = value.detach().cpu() if torch.is_tensor(value) else torch.as_tensor(np.array(value))
    if tensor.ndim == 0 or tensor.shape[1:] != column.shape:
        expected = ", ".join(map(str, ("batch", *column.shape)))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [{expected}]")
    return tensor
