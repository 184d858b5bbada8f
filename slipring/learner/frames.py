"""A replay for images, which keeps each observation once."""

from collections import OrderedDict, deque

import torch
from torch import Tensor

from slipring.data.schema import RowSchema
from slipring.learner.replay import Replay, empty_rows

# Two int64 frame numbers begin each stored row.
_LINKS = 16


def frame_count(capacity: int, reach: int) -> int:
    """How many frames a replay has room for: one a row, and one an episode of eight steps."""
    return capacity + capacity // 8 + 2 * reach


def stored_bytes(capacity: int, schema: RowSchema, reach: int) -> int:
    """The memory that a `FrameReplay` takes."""
    frame = schema.layout.nbytes
    return frame_count(capacity, reach) * frame + capacity * (_LINKS + schema.nbytes - 2 * frame)


class FrameReplay(Replay):
    """A replay that stores each observation once.

    Observations lie in a ring of frames, and a row holds the numbers of its two. A frame is
    recognised by its content, so nothing depends on where rows come from or in what order. A row
    refers at most `reach` frames back. When the ring of frames comes round sooner than that of
    rows, as with very short episodes, the oldest rows are forgotten early.
    """

    def __init__(
        self, capacity: int, schema: RowSchema, device: str, *, prioritized: bool, reach: int
    ) -> None:
        self._width, self._reach = schema.layout.nbytes, reach
        super().__init__(capacity, schema.nbytes, device, prioritized=prioritized)
        size = frame_count(capacity, reach)
        self._frames = empty_rows(size, self._width, device)
        self._frames_written = 0
        self._recent: OrderedDict[tuple[float, ...], int] = OrderedDict()
        # For each batch of rows held: the number after its last, and the oldest frame it may use.
        self._batches: deque[tuple[int, int]] = deque()
        # A frame's signature is its product with these. They are small enough for float64 to be
        # exact, and two frames agree in all four by a chance below 2**-80.
        bits = min(30, 45 - self._width.bit_length())
        seed = torch.Generator().manual_seed(0)
        self._mixer = torch.randint(2**bits, (self._width, 4), generator=seed).double().to(device)

    def _allocate(self) -> Tensor:
        width = _LINKS + self.row_bytes - 2 * self._width
        return empty_rows(self.capacity, width, self._device)

    def _first_after(self, count: int) -> int:
        return max(super()._first_after(count), self._survivor(self._frames_written + 2 * count))

    def _survivor(self, frames_written: int) -> int:
        """The oldest row whose frames are left once so many have been written."""
        first = self.first
        for end, oldest_frame in self._batches:
            if oldest_frame >= frames_written - len(self._frames):
                break
            first = end
        return first

    def add(self, rows: Tensor) -> None:
        for part in rows.to(self._device).split(min(self._reach // 2, self.capacity, 256)):
            if len(part):
                self._add(part)

    def _add(self, rows: Tensor) -> None:
        frames = rows[:, : 2 * self._width].reshape(-1, self._width)
        start, numbers, new = self._frames_written, list[int](), list[int]()
        for index, signature in enumerate(map(tuple, (frames.double() @ self._mixer).tolist())):
            if signature not in self._recent:
                self._recent[signature] = start + len(new)
                new.append(index)
            numbers.append(self._recent[signature])
        self._frames_written += len(new)
        while len(self._recent) > self._reach:
            self._recent.popitem(last=False)
        places = torch.arange(start, self._frames_written, device=self._device) % len(self._frames)
        self._frames[places] = frames[new]

        self._forget(self._survivor(self._frames_written))
        self._extend(len(rows))
        self._batches.append((self.written, max(0, start - self._reach)))
        while self._batches[0][0] <= self.first:
            self._batches.popleft()
        links = torch.tensor(numbers, device=self._device).view(-1, 2).view(torch.uint8)
        self._store(torch.cat([links, rows[:, 2 * self._width :]], dim=1))

    def gather(self, places: Tensor, out: Tensor) -> None:
        stored = self._rows.index_select(0, places)
        numbers = stored[:, :_LINKS].flatten().view(torch.int64) % len(self._frames)
        out[:, : 2 * self._width] = self._frames.index_select(0, numbers).view(
            len(out), 2 * self._width
        )
        out[:, 2 * self._width :] = stored[:, _LINKS:]
