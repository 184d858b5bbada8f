"""How observations repeat one another's frames, as those of a frame stack do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from slipring.data.layout import Column, ObservationLayout

# So many steps that change an image, and shift it by a frame, show that it is a stack.
ENOUGH_STEPS = 8


class Piece(NamedTuple):
    """Bytes of a packed observation, in which its frames take turns for `run` bytes each."""

    start: int
    stop: int
    run: int

    def frames(self, packed: Any, depth: int) -> Any:
        """A `[N, depth, turns, run]` view of `[N, bytes]`."""
        turns = (self.stop - self.start) // (depth * self.run)
        own = packed[:, self.start : self.stop]
        return own.reshape(len(packed), turns, depth, self.run).swapaxes(1, 2)


@dataclass(frozen=True)
class Stacking:
    """An observation as `depth` frames, of which each step brings one new one."""

    depth: int
    pieces: tuple[Piece, ...]

    @property
    def frame_bytes(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces) // self.depth

    @classmethod
    def whole(cls, layout: ObservationLayout) -> Self:
        """Each observation as one frame."""
        return cls(1, (Piece(0, layout.nbytes, layout.nbytes),))

    @classmethod
    def find(
        cls, layout: ObservationLayout, steps: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> Self:
        """The one that stores least, from packed observations before and after some steps.

        No step is asked for unless an image could be a stack.
        """
        shifts = {guess: 0 for leaf in layout.leaves for guess in _guesses(leaf)}
        for before, after in steps if shifts else ():
            for depth, piece in list(shifts):
                old, new = piece.frames(before, depth), piece.frames(after, depth)
                if np.array_equal(old[:, 1:], new[:, :-1]):
                    shifts[depth, piece] += not np.array_equal(old, new)
                else:
                    del shifts[depth, piece]
            if min(shifts.values(), default=ENOUGH_STEPS) >= ENOUGH_STEPS:
                break
        stacks: dict[int, dict[int, Piece]] = {}
        for (depth, piece), count in shifts.items():
            if count >= ENOUGH_STEPS:
                stacks.setdefault(depth, {})[piece.start] = piece
        found = [cls(depth, tuple(pieces.values())) for depth, pieces in stacks.items()]
        # What is not in a frame is stored with each row, for its state and for its next.
        return min([cls.whole(layout), *found], key=lambda s: s.frame_bytes * (1 - 2 * s.depth))


def _guesses(leaf: Column) -> Iterator[tuple[int, Piece]]:
    """Each depth and order that an image's first or last axis allows."""
    if leaf.image_axis is None:
        return
    for depth in range(2, max(leaf.shape[0], leaf.shape[-1]) + 1):
        if leaf.image_axis > 0 and leaf.shape[0] % depth == 0:
            yield depth, Piece(leaf.offset, leaf.end, (leaf.end - leaf.offset) // depth)
        if leaf.image_axis + 2 < len(leaf.shape) and leaf.shape[-1] % depth == 0:
            yield depth, Piece(leaf.offset, leaf.end, leaf.shape[-1] // depth * leaf.itemsize)
