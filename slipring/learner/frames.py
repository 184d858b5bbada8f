"""A replay for images, which keeps each frame once."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from slipring.data.layout import round_up
from slipring.data.schema import RowSchema
from slipring.data.stacking import Stacking
from slipring.learner.replay import Replay, empty_rows

# The bytes of rows that are taken in at once: on a CPU, few enough to stay in its cache as float64.
_PART_BYTES = {"cpu": 2**20, "cuda": 2**24}


@dataclass(frozen=True, kw_only=True)
class FrameStorage:
    """How rows are cut into the frames of their two observations, and the rest."""

    schema: RowSchema
    stacking: Stacking
    # How many frames back a row may find its own.
    reach: int

    @property
    def frames_in_a_row(self) -> int:
        return 2 * self.stacking.depth

    @property
    def link_bytes(self) -> int:
        """A stored row begins with the int64 number of each of its frames."""
        return 8 * self.frames_in_a_row

    @property
    def frame_bytes(self) -> int:
        """With padding, so that a frame can be read as 16-bit words."""
        return round_up(self.stacking.frame_bytes, 2)

    @cached_property
    def rest(self) -> list[slice]:
        """The bytes of a row that are in no frame."""
        sides, pieces = (0, self.schema.layout.nbytes), sorted(self.stacking.pieces)
        edges = [side + edge for side in sides for piece in pieces for edge in piece[:2]]
        spans = zip([0, *edges[1::2]], [*edges[::2], self.schema.nbytes], strict=True)
        return [slice(start, stop) for start, stop in spans if stop > start]

    @property
    def stored_row_bytes(self) -> int:
        return self.link_bytes + sum(part.stop - part.start for part in self.rest)

    def frame_count(self, capacity: int) -> int:
        """How many frames a replay has room for: one a row, and one an episode of eight steps."""
        return capacity + capacity // 8 + 2 * self.reach

    def nbytes(self, capacity: int) -> int:
        """The memory that a replay takes."""
        frames = self.frame_count(capacity) * self.frame_bytes
        return frames + capacity * self.stored_row_bytes

    def pairs(self, rows: Tensor, frames: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of the same bytes, in whole `rows` and in their `[N * frames_in_a_row, bytes]`."""
        width, depth = self.schema.layout.nbytes, self.stacking.depth
        frames = frames.view(len(rows), 2, depth, self.frame_bytes)[
            ..., : self.stacking.frame_bytes
        ]
        sizes = [(piece.stop - piece.start) // depth for piece in self.stacking.pieces]
        found = []
        for side in range(2):
            for piece, part in zip(
                self.stacking.pieces, frames[:, side].split(sizes, 2), strict=True
            ):
                in_row = piece.frames(rows[:, side * width :], depth)
                found.append((in_row, part.view(in_row.shape)))
        return found


class FrameReplay(Replay):
    """A replay that stores each frame once: each observation, or each picture of a stack.

    Frames lie in a ring, and a row holds the numbers of its own. A frame is recognised by its
    content, so nothing depends on where rows come from or in what order. When the ring of frames
    comes round sooner than that of rows, as with very short episodes, the oldest rows are forgotten
    early.
    """

    def __init__(
        self, capacity: int, storage: FrameStorage, device: str, *, prioritized: bool
    ) -> None:
        self._storage, width = storage, storage.frame_bytes
        super().__init__(capacity, storage.schema.nbytes, device, prioritized=prioritized)
        self._frames = empty_rows(storage.frame_count(capacity), width, device)
        self._frames_written = 0
        self._recent: OrderedDict[tuple[float, ...], int] = OrderedDict()
        # For each batch of rows held: the number after its last, and the oldest frame it may use.
        self._batches: deque[tuple[int, int]] = deque()
        most = -(-_PART_BYTES[torch.device(device).type] // self.row_bytes)
        self._part_rows = min(storage.reach // storage.frames_in_a_row, capacity, most)
        # A frame's signature is the product of these with its words. They are small enough for
        # float64 to be exact, and so many that two frames agree by a chance below 2**-80.
        bits, seed = 39 - width.bit_length(), torch.Generator().manual_seed(0)
        shape = -(-80 // bits), width // 2
        self._mixer = torch.randint(2**bits, shape, generator=seed).double().to(device)

    def _allocate(self) -> Tensor:
        return empty_rows(self.capacity, self._storage.stored_row_bytes, self._device)

    def _first_after(self, count: int) -> int:
        most = self._frames_written + count * self._storage.frames_in_a_row
        return max(super()._first_after(count), self._survivor(most))

    def _survivor(self, frames_written: int) -> int:
        """The oldest row whose frames are left once so many have been written."""
        first = self.first
        for end, oldest_frame in self._batches:
            if oldest_frame >= frames_written - len(self._frames):
                break
            first = end
        return first

    def add(self, rows: Tensor) -> None:
        for part in rows.to(self._device).split(self._part_rows):
            if len(part):
                self._add(part)

    def _add(self, rows: Tensor) -> None:
        storage = self._storage
        frames = rows.new_zeros(len(rows) * storage.frames_in_a_row, self._frames.shape[1])
        for in_row, in_frames in storage.pairs(rows, frames):
            in_frames.copy_(in_row)
        start, numbers, new = self._frames_written, list[int](), list[int]()
        signatures = self._mixer @ frames.view(torch.int16).double().T
        for index, signature in enumerate(zip(*signatures.tolist(), strict=True)):
            if signature not in self._recent:
                self._recent[signature] = start + len(new)
                new.append(index)
            numbers.append(self._recent[signature])
        self._frames_written += len(new)
        while len(self._recent) > storage.reach:
            self._recent.popitem(last=False)
        places = torch.arange(start, self._frames_written, device=self._device) % len(self._frames)
        self._frames[places] = frames[new]

        self._forget(self._survivor(self._frames_written))
        self._extend(len(rows))
        self._batches.append((self.written, max(0, start - storage.reach)))
        while self._batches[0][0] <= self.first:
            self._batches.popleft()
        links = torch.tensor(numbers, device=self._device).view(len(rows), -1).view(torch.uint8)
        self._store(torch.cat([links, *(rows[:, part] for part in storage.rest)], dim=1))

    def gather(self, places: Tensor, out: Tensor) -> None:
        storage, stored = self._storage, self._rows.index_select(0, places)
        start = storage.link_bytes
        numbers = stored[:, :start].flatten().view(torch.int64) % len(self._frames)
        for in_row, in_frames in storage.pairs(out, self._frames.index_select(0, numbers)):
            in_row.copy_(in_frames)
        for part in storage.rest:
            out[:, part] = stored[:, start : (start := start + part.stop - part.start)]
