"""Turns a function of tensors into one compiled graph."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slipring.compiling import builder, products, torch_internals
from slipring.compiling.binding import Function
from slipring.compiling.builder import build, trace
from slipring.compiling.dataflow import Dataflow
from slipring.compiling.pieces import Piece, split, whole
from slipring.compiling.side_thread import SideThread, SplitCall
from slipring.ipc import one_off
from slipring.ipc.linux import processor_identity

# Takes a list of the function's arguments.
Compiled = Callable[[list[Tensor]], Sequence[Tensor]]
Calls = Sequence[tuple[Function, Sequence[Tensor]]]
# Independent small kernels, such as Adam's for each weight, are launched as one.
_GPU_OPTIONS = {"combo_kernels": True, "combo_kernel_allow_mixed_sizes": 2}


def cache_folder() -> Path:
    """The folder of compiled libraries."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slipring"


def compile_calls(calls: Calls, side: SideThread | None = None) -> list[Compiled]:
    """A fast form of each function, for tensors shaped and strided like those given.

    May run each once, and so change the tensors.
    """
    if calls[0][1][0].device.type != "cpu":
        return [compile_in_process(*call) for call in calls]
    return Builds(calls, side=side).load()


class Builds:
    """The libraries of some calls on a CPU. Other processes build those that the cache lacks.

    Making one runs each call, and so may change the tensors. A build ends with its caller's process
    group. So only the first is left in the background: a caller that finds one begun waits for it,
    or short runs would never fill the cache.
    """

    def __init__(
        self, calls: Calls, *, background: bool = False, side: SideThread | None = None
    ) -> None:
        """With a `side` thread calls are split where they can be, and bound to their tensors."""
        flows = [Dataflow(*call) for call in calls]
        self._side, self._tensors = side, [tensors for _, tensors in calls]
        self._pieces = [split(flow, flows) if side else [whole(flow)] for flow in flows]
        self._libraries = {
            piece: cache_folder() / f"{fingerprint(piece)}.so" for piece in chain(*self._pieces)
        }
        missing = {
            library: (piece.function, [tensors[index] for index in piece.reads])
            for pieces, tensors in zip(self._pieces, self._tensors, strict=True)
            for piece in pieces
            if not builder.is_intact(library := self._libraries[piece])
        }
        self._background = background and not any(map(builder.was_begun, missing))
        self._errors: list[Exception] = []
        self._threads: list[threading.Thread] = []
        for library, (function, tensors) in missing.items():
            # Now, since a later call may swap the weights of the modules that it holds.
            arguments = one_off.Pickled(function), tensors, torch.get_num_threads(), library
            self._threads.append(threading.Thread(target=self._build, args=arguments, daemon=True))
            self._threads[-1].start()

    @property
    def due(self) -> bool:
        """Whether to `load` now: they have ended, or are to be waited for."""
        return not (self._background and any(thread.is_alive() for thread in self._threads))

    def load(self) -> list[Compiled]:
        """Wait for them. Raises the error of one that failed."""
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return [self._loaded(*call) for call in zip(self._pieces, self._tensors, strict=True)]

    def _loaded(self, pieces: list[Piece], tensors: Sequence[Tensor]) -> Compiled:
        libraries = [self._libraries[piece] for piece in pieces]
        if self._side is None:
            return torch_internals.load_library(libraries[0])
        if len(pieces) > 1:
            call = SplitCall(pieces, libraries, tensors, self._side)
            return lambda _: call()
        run = torch_internals.load_library(libraries[0])
        read = [tensors[index] for index in pieces[0].reads]
        return lambda _: run(read)

    def _build(self, *arguments: Any) -> None:
        try:
            build(*arguments)
        except Exception as error:
            self._errors.append(error)


def compile_in_process(function: Function, tensors: Sequence[Tensor]) -> Compiled:
    """Inductor's own wrapper around generated kernels, which is the form that a GPU takes.

    Without Dynamo, so the work is done now and not in the first call, and no guard can redo it.
    """
    graph = trace(function, tensors)
    options = builder.COMMON_OPTIONS | (_GPU_OPTIONS if tensors[0].is_cuda else {})
    compiled = torch_internals.compile_graph(graph, tensors, options)
    return lambda inputs: compiled(*inputs)


def fingerprint(piece: Piece) -> str:
    """A hash of every operation that a piece performs, and of what builds and runs it.

    It follows the computation and not the source, so a cached build cannot be stale.
    """
    modules = builder, products, torch_internals
    recipe = [Path(module.__file__ or "").read_bytes() for module in modules]
    machine = (torch.__version__, processor_identity(), torch.get_num_threads(), recipe)
    return hashlib.sha256(repr((machine, piece.description)).encode()).hexdigest()[:32]
