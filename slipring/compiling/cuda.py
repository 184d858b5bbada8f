"""CUDA graphs."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def capture(
    function: Callable[[], Result], generator: torch.Generator | None = None
) -> Callable[[], Result]:
    """`function` as one graph, replayed on the caller's stream, and its result filled in again.

    It really runs once first. No other thread may use the GPU meanwhile.
    """
    caller = torch.cuda.current_stream()
    # Captured kernels keep the priority of the stream that they were captured on.
    stream = torch.cuda.Stream(priority=caller.priority)
    stream.wait_stream(caller)
    with torch.cuda.stream(stream):
        # Libraries set up their workspaces for a stream on first use, which a capture forbids.
        function()
    graph = torch.cuda.CUDAGraph()
    if generator is not None:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Result:
        graph.replay()
        return result

    # The graph holds addresses only, so whatever `function` reads must live as long as it does.
    replay.function = function  # type: ignore[attr-defined]
    return replay
