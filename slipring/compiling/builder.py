"""Builds a native library from a function, in a process of its own.

The compiler takes some 200 MB and leaves threads and locks behind, which a learner would otherwise
carry all night.
"""

import fcntl
import gc
import os
import shutil
import uuid
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slipring.compiling import torch_internals
from slipring.compiling.binding import Function
from slipring.compiling.products import run_tiled
from slipring.ipc import one_off

COMMON_OPTIONS: dict[str, Any] = {
    # Draw the random numbers that eager code would, so that the two can be compared.
    "fallback_random": True,
}
_OPTIONS = COMMON_OPTIONS | {
    # One graph gains nothing from a pool of compiler processes.
    "compile_threads": 1,
    # The wrapper runs as fast as at O1, and builds in a quarter less time. O0 slows small updates.
    "aot_inductor.compile_wrapper_opt_level": os.environ.get(
        "AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "Og"
    ),
    "aot_inductor.enable_line_tables": False,
    # Only a debugging variable would run them.
    "size_asserts": False,
    # Take the processor's word for its vector instructions. Trial builds of each set take seconds.
    "cpp.vec_isa_ok": True,
    # Precompiled headers cost a first build 7 s, and would save each later one only 3.
    "aot_inductor.precompile_headers": False,
    "cpp.enable_floating_point_contract_flag": "fast",
    # A loop over fewer values a thread is done before a second thread has started on it.
    "cpp.min_chunk_size": 8192,
    # Vectorise loops over a column too, or their sines and cosines are taken one at a time.
    "cpp.enable_tiling_heuristics": False,
    # tanh from one exponential is right to 2e-7, and faster than the one that is right to a bit.
    "cpp.use_decompose_tanh": True,
    # Work out each row's loss terms once, and not again inside every loop that uses them.
    "realize_opcount_threshold": 12,
}


def trace(function: Function, tensors: Sequence[Tensor]) -> torch.fx.GraphModule:
    """`function` with its backward passes as one flat graph. Fails if it reads a value."""
    # The tracer knows an input by its identity, and would take one tensor given twice for one.
    distinct = [tensor.detach() for tensor in tensors]
    return torch_internals.trace_on_fake_tensors(lambda *inputs: function(*inputs), distinct)


def build(function: Function, tensors: Sequence[Tensor], threads: int, library: Path) -> None:
    """Write `library`, for CPU tensors shaped and strided like `tensors`.

    It may run with so many threads, or fewer.
    """
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Processes that want the same library take turns, and only the first builds it.
    with library.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_intact(library):
            _scratch(library).mkdir(exist_ok=True)
            try:
                one_off.call(partial(_build, function, list(tensors), threads, library))
            finally:
                shutil.rmtree(_scratch(library), ignore_errors=True)


def was_begun(library: Path) -> bool:
    """Whether a build of it is under way, or was killed."""
    return _scratch(library).exists()


def _scratch(library: Path) -> Path:
    return library.with_suffix(".build")


def is_intact(library: Path) -> bool:
    """Whether a library is there as it was built. Loading a damaged one can crash the process."""
    try:
        return library.with_suffix(".crc32").read_bytes() == _checksum(library)
    except FileNotFoundError:
        return False


def _checksum(library: Path) -> bytes:
    return b"%d" % zlib.crc32(library.read_bytes())


def _tiled(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
    with torch_internals.watching_operations(run_tiled):
        return function(*tensors)


def _build(function: Function, tensors: Sequence[Tensor], threads: int, library: Path) -> None:
    # The process ends with the build, which makes little garbage and many objects.
    gc.disable()
    torch.set_num_threads(threads)
    # Inductor writes the thread count into the code unless it equals this, and a learner may want
    # fewer. Its `dynamic_threads` option would put a barrier around even the smallest loop.
    os.cpu_count = lambda: threads
    # Inductor's own cache has no checksums, and would only hold a second copy. What a killed build
    # left in it may be cut short.
    folder = _scratch(library) / uuid.uuid4().hex
    folder.mkdir()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = str(folder)
    graph = trace(partial(_tiled, function), tensors)
    os.replace(torch_internals.build_library(graph, tensors, _OPTIONS), library)
    library.with_suffix(".crc32").write_bytes(_checksum(library))
