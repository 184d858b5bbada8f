"""A trained actor, as users and evaluation call it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.data.arrays import map_arrays
from slipring.data.devices import arrays_on
from slipring.data.layout import CANDIDATES, UNAVAILABLE, Column, convert_action_info
from slipring.policies.spec import PolicySpec


class Policy:
    """A trained actor on the CPU: raw batched observations in, the environment's actions out.

    One that has a carry keeps it from call to call, a row for each row of the batch.
    """

    def __init__(self, spec: PolicySpec, weights: Mapping[str, Tensor]) -> None:
        self.spec, self._weights, layout = spec, weights, spec.requests.layout
        self.leaves, self.action_info = spec.requests.leaves, layout.action_info
        self.mask_leaf = None if layout.mask_leaf is None else layout.leaves[layout.mask_leaf]
        self._to_env = spec.actions.mapping(arrays_on("cpu:0"))
        self._carry: Tensor | None = None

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
            action_info[column.name] = convert_action_info(column.name, value.float())
        if extra := [name for name, value in offered.values() if value is not None]:
            raise TypeError(f"this policy was trained without {extra[0]}")
        noise = (
            None if deterministic else torch.randn(len(leaves[0]), self.spec.requests.noise_size)
        )
        actions = self._step(leaves, action_info, noise)
        like = given[0]
        return map_arrays(
            lambda a: a.to(like.device) if torch.is_tensor(like) else a.numpy(), actions
        )

    def reset(self, mask: Any = None) -> None:
        """Forget the carry of the rows in `mask`, whose episodes begin anew, or of all."""
        if mask is None or self._carry is None:
            self._carry = None
        else:
            self._carry = self._carry.masked_fill(torch.as_tensor(mask).cpu().bool()[:, None], 0)

    def decide(
        self,
        leaves: Sequence[Tensor],
        action_info: Mapping[str, Tensor],
        carry: Tensor | None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The environment's actions and the next carry, as one traceable function."""
        answer = self.spec(self._weights, leaves, action_info, noise, carry)
        return self._to_env(answer.action), answer.carry

    def _step(
        self, leaves: Sequence[Tensor], action_info: Mapping[str, Tensor], noise: Tensor | None
    ) -> Tensor:
        carry, rows = self._carry, len(leaves[0])
        if carry is None:
            carry = torch.zeros(rows, self.spec.answers.carry_size)
        elif len(carry) != rows:
            raise ValueError(f"this policy remembers {len(carry)} rows, not {rows}; call reset()")
        with torch.no_grad():
            actions, self._carry = self.decide(leaves, action_info, carry, noise)
        return actions

    def in_float32(self) -> "Policy":
        """This policy, with float32 actions where the space has float64."""
        spec = dataclasses.replace(self.spec, actions=self.spec.actions.in_float32())
        return Policy(spec, self._weights)

    def on_packed(self, packed: np.ndarray) -> Any:
        """Deterministic actions for packed observations."""
        rows = torch.from_numpy(packed)
        action_info = {column.name: column.view(rows) for column in self.action_info}
        actions = self._step([leaf.view(rows) for leaf in self.leaves], action_info, None)
        return map_arrays(Tensor.numpy, actions)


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
