"""CUDA graphs, and the choice of kernels that repeat bit for bit."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from slipring.compiling import torch_internals

Result = TypeVar("Result")

# torch's allocators keep a pointer to a graph whose capture failed, so it must never be freed.
_failed: list[torch.cuda.CUDAGraph] = []


def capture(function: Callable[[], Result]) -> Callable[[], Result]:
    """`function` as one graph, replayed on the caller's stream, and its result filled in again.

    It really runs once first. No other thread may use the GPU meanwhile. After a failure the
    caller's stream and the default generator work as they did before.
    """
    caller = torch.cuda.current_stream()
    # Captured kernels keep the priority of the stream that they were captured on.
    stream = torch.cuda.Stream(priority=caller.priority)
    stream.wait_stream(caller)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.stream(stream):
        try:
            # Libraries set up their workspaces for a stream on first use, which a capture forbids.
            function()
        finally:
            torch.cuda.synchronize()
        with _no_garbage_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                _end_capture(graph, pool)

    def replay() -> Result:
        graph.replay()
        return result

    # The graph holds addresses only, so whatever `function` reads must live as long as it does.
    replay.function = function  # type: ignore[attr-defined]
    return replay


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Avoid atomic sums and kernels chosen by timing. An operation with no other form warns."""
    before = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=lenient)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Finalising an old graph or Triton kernel in mid-capture would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch gives up half way, with its generator and its allocator still in capture mode.
        _failed.append(graph)
        index = torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())
        with contextlib.suppress(RuntimeError):
            torch_internals.end_graph_allocations(index, pool)
        raise
