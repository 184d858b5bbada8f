"""A run's policy as one ONNX file, checked against onnxruntime."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.data.arrays import HOST, map_arrays
from slipring.data.layout import ACTION_INFO_KEYS, UNAVAILABLE, Column, convert_action_info
from slipring.data.tensors import Tensors
from slipring.envs.backends import component_task
from slipring.envs.source import EnvSource
from slipring.mdp.graph import as_observation
from slipring.policies.actions import ActionSpec
from slipring.policies.policy import Policy
from slipring.storage import checkpoints
from slipring.storage.loading import open_policy
from slipring.storage.stored_env import trained_source
from slipring.tools.onnx_file import (
    EXAMPLE_ROWS,
    ExportError,
    Function,
    is_batched,
    write,
)
from slipring.version import __version__

FORMAT_VERSION = 1
OUTPUT, STATE_IN, STATE_OUT = "actions", "state_in", "state_out"


def export(
    run_dir: str | os.PathLike[str],
    out: Path,
    *,
    checkpoint: str = "latest",
    raw: bool = False,
    opset: int | None = None,
) -> dict[str, Any]:
    """Export a run's policy as ONNX.

    Write `out`, only if it agrees with the policy. Returns its inputs, opset and difference. A
    component task's file takes the fields of its context, unless `raw`.
    """
    chosen, policy = open_policy(run_dir, checkpoint)
    whole_task = chosen.manifest["components"] and not raw
    if whole_task:
        source = trained_source(Path(run_dir).expanduser(), chosen).for_evaluation()
        function, example = _from_context(source, policy.in_float32())
    else:
        function, example = _from_observations(chosen, policy.in_float32())
    if size := policy.spec.answers.carry_size:
        if STATE_IN in example:
            raise ExportError(f"an observation is named {STATE_IN}, which the carry needs")
        example[STATE_IN] = torch.rand(EXAMPLE_ROWS, size, generator=torch.Generator())
    outputs = function(example).keys()
    names = {key: "input_" * (key in outputs) + key.replace(".", "_") for key in example}
    owners: dict[str, str] = {}
    for key, name in names.items():
        if owners.setdefault(name, key) != key:
            raise ExportError(f"{owners[name]} and {key} would both be named {name}")
    inputs = [
        {
            "name": names[source],
            "source": source,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": ["batch", *tensor.shape[1:]] if is_batched(tensor) else [*tensor.shape],
        }
        for source, tensor in example.items()
    ]
    metadata = {
        "format_version": FORMAT_VERSION,
        "slipring_version": __version__,
        "inputs": inputs,
        "action_space": _described(policy.spec.actions),
        "env_steps": chosen.progress.steps,
    }
    with tempfile.TemporaryDirectory(dir=out.absolute().parent) as folder:
        draft = Path(folder, "policy.onnx")
        opset, difference = write(function, example, names, metadata, draft, opset)
        draft.replace(out)
    return {"inputs": inputs, "opset": opset, "difference": difference}


def _described(actions: ActionSpec) -> dict[str, Any]:
    """A space of one part is that part, and any other lists its `parts`."""
    described = dataclasses.asdict(actions)
    plain = len(actions.parts) == 1 and not actions.members
    return described.pop("parts")[0] | described if plain else described


def _read_by(policy: Policy) -> tuple[list[Column], list[Column]]:
    """The leaves of the observation that a policy reads, and the action info from `info`."""
    if policy.mask_leaf is None:
        return [*policy.leaves], list(policy.action_info)
    return [*policy.leaves, policy.mask_leaf], [
        o for o in policy.action_info if o.name != UNAVAILABLE
    ]


def _decide(policy: Policy, values: Mapping[str, Tensor]) -> Tensors:
    found = {column.name: values[ACTION_INFO_KEYS[column.name]] for column in _read_by(policy)[1]}
    if policy.mask_leaf:
        found[UNAVAILABLE] = values[policy.mask_leaf.name]
    action_info = {name: convert_action_info(name, v.float()) for name, v in found.items()}
    leaves = [values[leaf.name] for leaf in policy.leaves]
    actions, carry = policy.decide(leaves, action_info, values.get(STATE_IN))
    return _named(OUTPUT, actions) | ({} if carry is None else {STATE_OUT: carry})


def _named(name: str, actions: Any) -> Tensors:
    """Each array of a Dict or Tuple of actions is an output of its own."""
    if isinstance(actions, Tensor):
        return {name: actions}
    members = actions.items() if isinstance(actions, dict) else enumerate(actions)
    return {k: v for key, inner in members for k, v in _named(f"{name}_{key}", inner).items()}


def _from_observations(
    checkpoint: checkpoints.Checkpoint, policy: Policy
) -> tuple[Function, Tensors]:
    """The example is real rows, where the run still has any."""
    schema, (leaves, action_info) = checkpoint.schema, _read_by(policy)
    intact = (span for segment in checkpoint.segments[-1:] for span in checkpoint.intact(segment))
    rows = next(checkpoint.rows(intact), torch.zeros(1, schema.nbytes, dtype=torch.uint8))
    states = schema.views(rows[torch.linspace(0, len(rows) - 1, EXAMPLE_ROWS).long()])["state"]
    example = {leaf.name: leaf.view(states).clone() for leaf in leaves}
    for column in action_info:
        view = column.view(states).clone()
        example[ACTION_INFO_KEYS[column.name]] = convert_action_info(column.name, view)
    return partial(_decide, policy), dict(sorted(example.items()))


def _from_context(source: EnvSource, policy: Policy) -> tuple[Function, Tensors]:
    """The example is the context after a few random steps."""
    with contextlib.closing(source.make(EXAMPLE_ROWS)) as env:
        task, (leaves, action_info) = component_task(env), _read_by(policy)
        components = {leaf.name: task.terms["observation"][leaf.name] for leaf in leaves}
        components |= {
            key: task.terms["info"][key] for key in (ACTION_INFO_KEYS[o.name] for o in action_info)
        }
        uniform, (seen, info) = HOST.sampler("uniform", np.random.default_rng(0)), env.reset(seed=0)
        for _ in range(5):
            mask = info.get(ACTION_INFO_KEYS[UNAVAILABLE]) if policy.action_info else None
            mask = policy.mask_leaf.pick(seen) if policy.mask_leaf else mask
            unavailable = (
                None if mask is None else convert_action_info(UNAVAILABLE, HOST.adopt(mask))
            )
            drawn = policy.spec.actions.mapping()(
                policy.spec.actions.random(uniform, EXAMPLE_ROWS, unavailable)
            )
            seen, *_, info = env.step(
                map_arrays(partial(torch.as_tensor, device=task.device), drawn)
            )
        readers = {path: c for c in components.values() for path in c.dynamic_vars.values()}
        fields = {
            p: torch.as_tensor(readers[p].read(task.simulator.context, p)) for p in sorted(readers)
        }
        # Most runtimes that a robot has lack float64.
        example = {
            p: (v.float() if v.is_floating_point() else v).to("cpu", copy=True)
            for p, v in fields.items()
        }
    constants = {name: c.constants_on(torch.device("cpu")) for name, c in components.items()}

    def function(values: Mapping[str, Tensor]) -> Tensors:
        seen = {
            name: as_observation(
                c.compute_func(
                    **{k: values[p] for k, p in c.dynamic_vars.items()}, **constants[name]
                )
            )
            for name, c in components.items()
        }
        return _decide(policy, {**values, **seen})

    return function, example
