"""A run's policy as one ONNX file, checked against onnxruntime."""

import contextlib
import dataclasses
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import slipring
from slipring.data.arrays import HOST
from slipring.data.layout import OFFER_KEYS, UNAVAILABLE
from slipring.envs.backends import component_task, find_maker, make
from slipring.mdp.graph import as_observation
from slipring.policies.actions import ActionChoices
from slipring.policies.networks import Tensors
from slipring.policies.policy import Policy
from slipring.runtime import checkpoints
from slipring.runtime.loading import open_policy

FORMAT_VERSION = 1
OUTPUT = "actions"
# Rows in the example. No other axis is likely to have this size.
EXAMPLE_ROWS = 37
TOLERANCE = 1e-4

Function = Callable[[Mapping[str, Tensor]], Tensor]


class ExportError(RuntimeError):
    pass


def export(
    run_dir: str | os.PathLike[str], out: Path, *, checkpoint: str = "latest", raw: bool = False
) -> dict[str, Any]:
    """Write `out`, only if it agrees with the policy. Returns its inputs and the difference.

    A component task's file takes the fields of its context, unless `raw`.
    """
    chosen, policy = open_policy(run_dir, checkpoint)
    whole_task = chosen.manifest["components"] and not raw
    function, example = (_from_context if whole_task else _from_observations)(chosen, policy)
    names = {source: source.replace(".", "_") for source in example}
    owners = {OUTPUT: "the output"}
    for source, name in names.items():
        if owners.setdefault(name, source) != source:
            raise ExportError(f"{owners[name]} and {source} would both be named {name}")
    inputs = [
        {
            "name": names[source],
            "source": source,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": ["batch", *tensor.shape[1:]] if _batched(tensor) else [*tensor.shape],
        }
        for source, tensor in example.items()
    ]
    metadata = {
        "format_version": FORMAT_VERSION,
        "slipring_version": slipring.__version__,
        "inputs": inputs,
        "action_space": dataclasses.asdict(policy.actions),
        "env_steps": chosen.progress.steps,
    }
    with tempfile.TemporaryDirectory(dir=out.absolute().parent) as folder:
        draft = Path(folder, "policy.onnx")
        _write(function, example, list(names.values()), metadata, draft)
        difference = _check(draft, function, example, names)
        draft.replace(out)
    return {"inputs": inputs, "difference": difference}


def _batched(tensor: Tensor) -> bool:
    return tensor.shape[:1] == (EXAMPLE_ROWS,)


def _offers(policy: Policy, values: Mapping[str, Tensor]) -> Tensors:
    found = {offer.name: values[OFFER_KEYS[offer.name]] for offer in policy.offers}
    return {name: ~v.bool() if name == UNAVAILABLE else v.float() for name, v in found.items()}


def _from_observations(
    checkpoint: checkpoints.Checkpoint, policy: Policy
) -> tuple[Function, Tensors]:
    """The example is real rows, where the run still has any."""
    schema, intact = (
        checkpoint.schema,
        [s for s in checkpoint.segments[-1:] if checkpoint.is_intact(s)],
    )
    rows = next(checkpoint.rows(intact), torch.zeros(1, schema.nbytes, dtype=torch.uint8))
    states = schema.views(rows[torch.linspace(0, len(rows) - 1, EXAMPLE_ROWS).long()])["state"]
    example = {leaf.name: leaf.view(states).clone() for leaf in policy.leaves}
    for offer in policy.offers:
        view = offer.view(states).clone()
        example[OFFER_KEYS[offer.name]] = ~view if offer.name == UNAVAILABLE else view

    def function(values: Mapping[str, Tensor]) -> Tensor:
        return policy.decide([values[leaf.name] for leaf in policy.leaves], _offers(policy, values))

    return function, dict(sorted(example.items()))


def _from_context(checkpoint: checkpoints.Checkpoint, policy: Policy) -> tuple[Function, Tensors]:
    """The example is the context after a few random steps."""
    config = checkpoint.config.env
    if not torch.cuda.is_available():
        config = dataclasses.replace(config, device="cpu")
    with contextlib.closing(make(config, find_maker(config), EXAMPLE_ROWS)) as env:
        task = component_task(env)
        components = {leaf.name: task.terms["observation"][leaf.name] for leaf in policy.leaves}
        components |= {
            key: task.terms["info"][key] for key in (OFFER_KEYS[o.name] for o in policy.offers)
        }
        uniform, info = HOST.sampler("uniform", np.random.default_rng(0)), env.reset(seed=0)[1]
        for _ in range(5):
            mask = (
                info.get(OFFER_KEYS[UNAVAILABLE])
                if isinstance(policy.actions, ActionChoices)
                else None
            )
            drawn = policy.actions.random(
                uniform, EXAMPLE_ROWS, None if mask is None else HOST.adopt(mask) == 0
            )
            info = env.step(torch.as_tensor(policy.actions.mapping()(drawn), device=task.device))[
                -1
            ]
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

    def function(values: Mapping[str, Tensor]) -> Tensor:
        seen = {
            name: as_observation(
                c.compute_func(
                    **{k: values[p] for k, p in c.dynamic_vars.items()}, **constants[name]
                )
            )
            for name, c in components.items()
        }
        return policy.decide([seen[leaf.name] for leaf in policy.leaves], _offers(policy, seen))

    return function, example


def _write(
    function: Function, example: Tensors, names: list[str], metadata: dict[str, Any], path: Path
) -> None:
    class Whole(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> Tensor:
            return function(dict(zip(example, tensors, strict=True)))

    batch = torch.export.Dim("batch")
    axes = tuple({0: batch} if _batched(tensor) else None for tensor in example.values())
    # The exporter's remarks are about its own workings.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Whole().eval(),
                tuple(example.values()),
                input_names=names,
                output_names=[OUTPUT],
                dynamic_shapes=(axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"the policy has no ONNX form: {error.__cause__ or error}") from error
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph:
        # They hold stack traces, with the paths of this machine.
        node.metadata_props.clear()
    program.save(path, external_data=False)


def _check(path: Path, function: Function, example: Tensors, names: Mapping[str, str]) -> float:
    """On batches of three sizes, since an axis may have been fixed at the example's."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, worst = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]), 0.0
    for rows in (1, 5, EXAMPLE_ROWS):
        values = {k: v[-rows:] if _batched(v) else v for k, v in example.items()}
        with torch.no_grad():
            wanted = function(values).numpy()
        try:
            (found,) = session.run(None, {names[k]: v.numpy() for k, v in values.items()})
        except Exception as error:
            raise ExportError(f"onnxruntime cannot run it on {rows} rows: {error}") from error
        worst = max(worst, float(np.abs(found - wanted).max()))
        if not np.allclose(found, wanted, rtol=0, atol=TOLERANCE * max(1, np.abs(wanted).max())):
            raise ExportError(f"onnxruntime's actions differ from the policy's by {worst:.3g}")
    return worst
