"""Turns a function that updates tensors in place into one compiled graph."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from slipring.ipc.linux import processor_identity

Function = Callable[..., tuple[()]]

_OPTIONS: dict[str, Any] = {
    # One graph gains nothing from a pool of compiler processes.
    "compile_threads": 1,
    "cpp.enable_floating_point_contract_flag": "fast",
    # Work out each row's loss terms once, and not again inside every loop that uses them.
    "realize_opcount_threshold": 12,
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipring"


def trace(function: Function, tensors: Sequence[Tensor]) -> torch.fx.GraphModule:
    """`function` with its backward passes as one flat graph. Fails if it reads a value."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)


def compile_call(function: Function, tensors: Sequence[Tensor]) -> Callable[[], object]:
    """A fast `function(*tensors)`. May run it once, and so change the tensors."""
    if tensors[0].device.type != "cpu":
        compiled = torch.compile(trace(function, tensors), fullgraph=True, dynamic=False)
        return partial(compiled, *tensors)
    library = cache_folder() / f"{fingerprint(function, tensors)}.so"
    if not library.exists():
        _build(trace(function, tensors), tensors, library)
    # The runner itself, because the public loader imports the whole compiler, for seconds.
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return partial(runner.run, list(tensors))


def _build(graph: torch.fx.GraphModule, tensors: Sequence[Tensor], library: Path) -> None:
    from torch._inductor import aot_compile

    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        built = aot_compile(graph, tuple(tensors), options=dict(_OPTIONS))
    # Whole or absent, also when two runs build it at once or the power fails.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        with open(shutil.copy(str(built), folder), "rb") as copy:
            os.fsync(copy.fileno())
        os.replace(copy.name, library)


def fingerprint(function: Function, tensors: Sequence[Tensor]) -> str:
    """A hash of every operation that one real call performs, and of what builds and runs it.

    It follows the computation and not the source, so a cached build cannot be stale.
    """
    with _Recorder(tensors) as recorder:
        function(*tensors)
    machine = (torch.__version__, processor_identity(), torch.get_num_threads(), _OPTIONS)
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
