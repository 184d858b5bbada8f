"""Turns a function that updates tensors in place into one compiled graph."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from slipring.ipc.linux import processor_identity
from slipring.learner import builder
from slipring.learner.builder import Function, build, trace


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipring"


def compile_call(function: Function, tensors: Sequence[Tensor]) -> Callable[[], object]:
    """A fast `function(*tensors)`. May run it once, and so change the tensors."""
    if tensors[0].device.type != "cpu":
        compiled = torch.compile(trace(function, tensors), fullgraph=True, dynamic=False)
        return partial(compiled, *tensors)
    library = cache_folder() / f"{fingerprint(function, tensors)}.so"
    if not library.exists():
        build(function, tensors, library)
    # The runner itself, because the public loader imports the whole compiler, for seconds.
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return partial(runner.run, list(tensors))


def fingerprint(function: Function, tensors: Sequence[Tensor]) -> str:
    """A hash of every operation that one real call performs, and of what builds and runs it.

    It follows the computation and not the source, so a cached build cannot be stale.
    """
    with _Recorder(tensors) as recorder:
        function(*tensors)
    recipe = Path(builder.__file__).read_bytes()
    machine = (torch.__version__, processor_identity(), torch.get_num_threads(), recipe)
    return hashlib.sha256(repr((machine, recorder.lines)).encode()).hexdigest()[:32]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # Holding each tensor keeps its id from being used again.
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self.lines = [repr([self._define(tensor) for tensor in inputs])]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping it would import it, which takes over a second.
        return False

    def _define(self, tensor: Tensor) -> str:
        number, _ = self._numbers.setdefault(id(tensor), (len(self._numbers), tensor))
        return f"%{number} {tensor.dtype} {tensor.shape} {tensor.stride()}"

    def _mention(self, tensor: Tensor) -> str:
        constant = "" if id(tensor) in self._numbers else repr(tensor.tolist())
        return self._define(tensor) + constant

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_map_only(Tensor, self._mention, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        self.lines.append(repr((str(func), inputs, tree_map_only(Tensor, self._define, result))))
        return result
