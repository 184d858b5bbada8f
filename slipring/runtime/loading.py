"""Reading a run's policy and replay. Neither needs the environment, and neither runs its code."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from slipring.algorithms import make_algorithm
from slipring.configs.schema import build_config, dotted_values
from slipring.data.observations import dict_to_tensordict, flatten_leaves
from slipring.data.transitions import TransitionBatch
from slipring.policies.actions import ActionBounds
from slipring.policies.networks import Tensors
from slipring.runtime import checkpoints


class Policy:
    """A trained actor on the CPU: raw batched observations in, the environment's actions out."""

    def __init__(self, checkpoint: checkpoints.Checkpoint, state: Tensors) -> None:
        algo = build_config(dotted_values({"algo": checkpoint.manifest["config"]["algo"]})).algo
        layout = checkpoint.schema.layout
        self._leaves = [layout.leaves[index] for index in layout.actor]
        self._bounds = ActionBounds.from_json(checkpoint.manifest["action_bounds"])
        self._algorithm = make_algorithm(algo, layout, self._bounds.size)
        self._weights = self._algorithm.policy_weights(state)

    def __call__(self, observations: Any, *, deterministic: bool = True) -> Any:
        """Arrays give an array, and tensors a tensor on their device.

        A dictionary needs only the groups that the actor sees.
        """
        given = [self._pick(leaf, observations) for leaf in self._leaves]
        tensors = [torch.as_tensor(value).detach().cpu() for value in given]
        for leaf, tensor in zip(self._leaves, tensors, strict=True):
            if tensor.ndim == 0 or tensor.shape[1:] != leaf.shape:
                expected = ", ".join(map(str, ("batch", *leaf.shape)))
                raise ValueError(
                    f"observation {leaf.name!r} has shape {list(tensor.shape)}, "
                    f"expected [{expected}]"
                )
        seen = flatten_leaves(tensors)
        noise = None if deterministic else torch.randn(len(seen), self._algorithm.act_noise)
        actions = self._bounds.scale(self._algorithm.act(self._weights, seen, noise).numpy())
        if isinstance(given[0], torch.Tensor):
            return torch.from_numpy(actions).to(given[0].device)
        return actions

    @staticmethod
    def _pick(leaf: Any, observations: Any) -> torch.Tensor | np.ndarray:
        if leaf.path and not isinstance(observations, Mapping):
            raise TypeError(f"this policy takes a dictionary that holds {leaf.name!r}")
        try:
            value = leaf.pick(observations)
        except KeyError:
            raise KeyError(f"the observations lack {leaf.name!r}, which the actor sees") from None
        return value if isinstance(value, torch.Tensor) else np.array(value)


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def load_policy(
    run_dir: str | os.PathLike[str], checkpoint: Literal["latest", "best"] = "latest"
) -> Policy:
    """The policy of the run's latest checkpoint, or of the one with the best mean return."""
    if checkpoint not in ("latest", "best"):
        raise ValueError(f"checkpoint is 'latest' or 'best', got {checkpoint!r}")
    path = Path(run_dir).expanduser()
    found = list(checkpoints.readable(path, _warn))
    ordered = checkpoints.best_first(found) if checkpoint == "best" else found
    for chosen, state in checkpoints.with_state(ordered, _warn):
        return Policy(chosen, state)
    raise checkpoints.none_usable(path)


def load_replay(run_dir: str | os.PathLike[str]) -> TransitionBatch:
    """Every row of the run's latest replay, oldest first, with raw observations, on the CPU."""
    checkpoint, _, segments = checkpoints.newest_usable(Path(run_dir).expanduser(), _warn)
    schema, start = checkpoint.schema, 0
    count = sum(len(checkpoint.held_in(segment)) for segment in segments)
    rows = torch.empty(count, schema.nbytes, dtype=torch.uint8)
    for chunk in checkpoint.rows(segments):
        rows[start : start + len(chunk)] = chunk
        start += len(chunk)

    def observation(views: list[torch.Tensor]) -> Any:
        if not schema.layout.leaves[0].path:
            return views[0]
        nested: dict[str, Any] = {}
        for leaf, view in zip(schema.layout.leaves, views, strict=True):
            node = nested
            for key in leaf.path[:-1]:
                node = node.setdefault(key, {})
            node[leaf.path[-1]] = view
        return dict_to_tensordict(nested)

    fields = schema.unpack(rows, observation)
    return TransitionBatch(**{name: value.contiguous() for name, value in fields.items()})
