"""A function of named tensors as an ONNX file that old runtimes can open."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slipring.compiling.binding import bind
from slipring.data.tensors import Tensors

# Rows in the example. No other axis is likely to have this size.
EXAMPLE_ROWS = 37
TOLERANCE = 1e-4
# The oldest opset that is tried, and the oldest that torch writes by itself.
OLDEST_OPSET, NATIVE_OPSET = 13, 18

# From the inputs to the outputs, both by name.
Function = Callable[[Mapping[str, Tensor]], Tensors]


class ExportError(RuntimeError):
    pass


def is_batched(tensor: Tensor) -> bool:
    """Whether an example input has a batch axis."""
    return tensor.shape[:1] == (EXAMPLE_ROWS,)


def write(
    function: Function,
    example: Tensors,
    names: Mapping[str, str],
    metadata: dict[str, Any],
    path: Path,
    opset: int | None,
) -> tuple[int, float]:
    """Write `function` to `path` as ONNX.

    In `opset`, or the oldest that gives the right actions. Returns that, and the difference.
    """
    import onnx

    newest = max(NATIVE_OPSET, opset or 0)
    model = _trace(function, example, list(names.values()), metadata, newest)

    def save_in(version: int) -> tuple[int, float]:
        try:
            converted = onnx.version_converter.convert_version(model, version)
            converted.ir_version = onnx.helper.find_min_ir_version_for(converted.opset_import, True)
            onnx.checker.check_model(converted, full_check=True)
        except Exception as error:
            raise ExportError(f"the policy has no form in opset {version}: {error}") from error
        onnx.save(converted, path)
        return version, _check(path, function, example, names)

    for version in () if opset else range(OLDEST_OPSET, newest):
        with contextlib.suppress(ExportError):
            return save_in(version)
    return save_in(opset or newest)


class _SplitsAsSlices(torch.overrides.TorchFunctionMode):
    """ONNX cannot convert a Split to an opset before 18."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (Tensor.chunk, Tensor.split, torch.chunk, torch.split):
            return result
        axis = args[2] if len(args) > 2 else (kwargs or {}).get("dim", 0)
        sizes = [part.shape[axis] for part in result]
        return tuple(args[0].narrow(axis, sum(sizes[:i]), size) for i, size in enumerate(sizes))


def _trace(
    function: Function, example: Tensors, names: list[str], metadata: dict[str, Any], opset: int
) -> Any:
    positional, _ = bind(lambda values: (*function(values).values(),), {"values": example})

    class Whole(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            with _SplitsAsSlices():
                return positional(*tensors)

    batch = torch.export.Dim("batch")
    axes = tuple({0: batch} if is_batched(tensor) else None for tensor in example.values())
    # The exporter's remarks are about its own workings.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Whole().eval(),
                tuple(example.values()),
                input_names=names,
                output_names=list(function(example)),
                dynamic_shapes=(axes,),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(f"the policy has no ONNX form: {error.__cause__ or error}") from error
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    graph = program.model.graph
    values = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    for value in (value for node in graph for value in node.outputs if value.name in names):
        # A step of the graph is named after its operation, as an input may be too.
        value.name = f"{value.name}.result"
    for part in (graph, *graph, *values):
        # They hold stack traces, with the paths of this machine, and older formats lack them.
        part.metadata_props.clear()
    return program.model_proto


def _check(path: Path, function: Function, example: Tensors, names: Mapping[str, str]) -> float:
    """On batches of three sizes, since an axis may have been fixed at the example's."""
    import onnxruntime

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for rows in (1, 5, EXAMPLE_ROWS):
        values = {k: v[-rows:] if is_batched(v) else v for k, v in example.items()}
        with torch.no_grad():
            results = function(values).values()
        wanted = np.hstack([t.numpy().reshape(rows, -1) for t in results], dtype=float)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            outputs = session.run(None, {names[k]: v.numpy() for k, v in values.items()})
        except Exception as error:
            raise ExportError(f"onnxruntime cannot run it on {rows} rows: {error}") from error
        found = np.hstack([output.reshape(len(output), -1) for output in outputs])
        worst = max(worst, float(np.abs(found - wanted).max()))
        if not np.allclose(found, wanted, rtol=0, atol=TOLERANCE * max(1, np.abs(wanted).max())):
            raise ExportError(f"onnxruntime's actions differ from the policy's by {worst:.3g}")
    return worst
