"""Turns a function of tensors into one compiled graph."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slipring.compiling import builder, torch_internals
from slipring.compiling.binding import Function
from slipring.compiling.builder import build, trace
from slipring.compiling.torch_internals import map_tensors
from slipring.ipc.linux import processor_identity

# Takes a list of the function's arguments.
Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
# Independent small kernels, such as Adam's for each weight, are launched as one.
_GPU_OPTIONS = {"combo_kernels": True, "combo_kernel_allow_mixed_sizes": 2}


def cache_folder() -> Path:
    """The folder of compiled libraries."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipring"


def compile_calls(calls: Sequence[tuple[Function, Sequence[Tensor]]]) -> list[Compiled]:
    """A fast form of each function, for tensors shaped and strided like those given.

    May run each once, and so change the tensors.
    """
    if calls[0][1][0].device.type != "cpu":
        return [compile_in_process(*call) for call in calls]
    libraries = [cache_folder() / f"{fingerprint(*call)}.so" for call in calls]
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(build, *call, torch.get_num_threads(), library)
            for call, library in zip(calls, libraries, strict=True)
            if not builder.is_intact(library)
        ]
    for done in builds:
        done.result()
    return [torch_internals.load_library(path) for path in libraries]


def compile_in_process(function: Function, tensors: Sequence[Tensor]) -> Compiled:
    """Inductor's own wrapper around generated kernels, which is the form that a GPU takes.

    Without Dynamo, so the work is done now and not in the first call, and no guard can redo it.
    """
    graph = trace(function, tensors)
    options = builder.COMMON_OPTIONS | (_GPU_OPTIONS if tensors[0].is_cuda else {})
    compiled = torch_internals.compile_graph(graph, tensors, options)
    return lambda inputs: compiled(*inputs)


def fingerprint(function: Function, tensors: Sequence[Tensor]) -> str:
    """A hash of every operation that one real call performs, and of what builds and runs it.

    It follows the computation and not the source, so a cached build cannot be stale.
    """
    recorder = _Recorder(tensors)
    with torch_internals.watching_operations(recorder.run):
        recorder.lines.append(repr([recorder.define(result) for result in function(*tensors)]))
    recipe = Path(builder.__file__).read_bytes()
    machine = (torch.__version__, processor_identity(), torch.get_num_threads(), recipe)
    return hashlib.sha256(repr((machine, recorder.lines)).encode()).hexdigest()[:32]


class _Recorder:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        # Holding each tensor keeps its id from being used again.
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self.lines = [repr([self.define(tensor) for tensor in inputs])]

    def define(self, tensor: Tensor) -> str:
        number, _ = self._numbers.setdefault(id(tensor), (len(self._numbers), tensor))
        return f"%{number} {tensor.dtype} {tensor.shape} {tensor.stride()}"

    def _mention(self, tensor: Tensor) -> str:
        constant = "" if id(tensor) in self._numbers else repr(tensor.tolist())
        return self.define(tensor) + constant

    def run(self, operation: Any, args: Any, kwargs: Any) -> Any:
        inputs = map_tensors(self._mention, (args, kwargs))
        result = operation(*args, **kwargs)
        self.lines.append(repr((str(operation), inputs, map_tensors(self.define, result))))
        return result
