"""Runs the two pieces of a call on two threads, which meet once, at its end.

Neither may write what the other reads. So the smaller piece works on its own copy of each such
tensor: those are filled before the pieces start, and its writes are copied back once both have
ended. The result is the same, bit for bit, when they run one after the other.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from slipring.compiling import torch_internals
from slipring.compiling.pieces import Piece


class SideThread:
    """The thread for the smaller pieces. While it is not `in_use`, the caller runs them."""

    def __init__(self) -> None:
        self._pool, self.in_use = ThreadPoolExecutor(1, "side"), False
        # How many calls have a piece for it.
        self.calls = 0

    def prepare(self, setup: Callable[[], None]) -> None:
        """Call `setup` there, for what is a thread's own: its cores, and its OpenMP team."""
        self._pool.submit(setup).result()

    def run(self, own: Callable[[], None], side: Callable[[], None]) -> None:
        offered = self._pool.submit(side) if self.in_use else None
        try:
            own()
        finally:
            # If its core was busy all this time, it has not begun.
            if offered is None or offered.cancel():
                side()
            else:
                offered.result()

    def close(self) -> None:
        self._pool.shutdown()


class SplitCall:
    """A call of two built pieces, on the tensors that it was made with."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        libraries: Sequence[Path],
        tensors: Sequence[Tensor],
        thread: SideThread,
    ) -> None:
        (own, side), self._thread = pieces, thread
        thread.calls += 1
        results = sorted(side.writes.intersection(own.reads))
        copies = {i: tensors[i].clone() for i in (*own.writes.intersection(side.reads), *results)}
        self._fill = torch_internals.copier([*copies.values()], [tensors[i] for i in copies])
        self._commit = torch_internals.copier(
            [tensors[i] for i in results], [copies[i] for i in results]
        )
        self._own = torch_internals.bind_library(libraries[0], [tensors[i] for i in own.reads])
        self._side = torch_internals.bind_library(
            libraries[1], [copies.get(i, tensors[i]) for i in side.reads]
        )

    def __call__(self) -> tuple[()]:
        self._fill()
        self._thread.run(self._own, self._side)
        self._commit()
        return ()
