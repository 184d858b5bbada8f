"""The replay: a ring of packed rows on the learner's device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slipring.learner.priorities import Priorities


@dataclass(frozen=True)
class Shard:
    """Which of how many learners this is."""

    rank: int = 0
    count: int = 1


WHOLE = Shard()


def empty_rows(count: int, width: int, device: str) -> Tensor:
    """An uninitialised `[count, width]` of bytes, whose host pages are touched as they fill."""
    if device == "cpu":
        # NumPy asks for huge pages, which take fewer faults to fill and fewer TLB entries.
        return torch.from_numpy(np.empty((count, width), np.uint8))
    return torch.empty(count, width, dtype=torch.uint8, device=device)


class Replay:
    """The replay buffer: a ring of packed rows on the learner's device.

    Rows are numbered over the run, and it holds those from `first` up to `written`. Among several
    learners, row n belongs to rank `n % count`. Each is told of every row, and stores its own. Only
    the learner's thread adds and samples, in order on one stream, so no sample is torn.
    """

    def __init__(
        self,
        capacity: int,
        row_bytes: int,
        device: str,
        *,
        prioritized: bool = False,
        shard: Shard = WHOLE,
    ) -> None:
        self._shard, self._places, self._device = shard, -(-capacity // shard.count), device
        self.capacity, self.row_bytes = capacity, row_bytes
        self._rows = self._allocate()
        self.priorities = Priorities(self._places, device) if prioritized else None
        # `stored` follows `written` once the rows are in place.
        self.first = self.written = self.stored = 0
        # The oldest row that a save, on its own thread, has yet to read.
        self.needed_from: int | None = None
        # Where its own rows begin and how many there are, on the device for a captured graph.
        self._start, self._size = torch.tensor([0, 1], device=device).unbind()

    def _allocate(self) -> Tensor:
        return empty_rows(self._places, self.row_bytes, self._device)

    def __len__(self) -> int:
        return self.written - self.first

    def start_at(self, number: int) -> None:
        """Give the first row this number, as a restored replay does."""
        self.first = self.written = self.stored = number

    def can_add(self, count: int) -> bool:
        """Whether `count` more rows would spare those that a save still needs."""
        needed = self.needed_from
        return needed is None or self._first_after(count) <= needed

    def _first_after(self, count: int) -> int:
        """The oldest row that is sure to outlast `count` more."""
        return max(self.first, self.written + count - self.capacity)

    def add(self, rows: Tensor) -> None:
        """Copy in `[N, bytes]` from any device."""
        self._extend(len(rows))
        self._store(rows[-self.capacity :])

    def _extend(self, count: int) -> None:
        self.written += count
        self._forget(self.written - self.capacity)

    def _forget(self, first: int) -> None:
        if self.priorities:
            for places in self._slices(self.first, min(first, self.first + self.capacity)):
                self.priorities.fill(places, 0.0)
        self.first = max(self.first, first)
        self._start.fill_(self._own(self.first))
        self._size.fill_(max(1, self._own(self.written) - self._own(self.first)))

    def _store(self, rows: Tensor) -> None:
        """Write the newest rows, as they are kept."""
        number, start = self.written - len(rows), 0
        rows = rows[self.mine(number)]
        for places in self._slices(number, self.written):
            self._rows[places] = rows[start : (start := start + places.stop - places.start)]
            if self.priorities:
                self.priorities.fill(places, self.priorities.highest)
        self.stored = self.written

    def mine(self, number: int) -> slice:
        """This learner's among the rows from `number` on."""
        return slice((self._shard.rank - number) % self._shard.count, None, self._shard.count)

    def _own(self, number: int) -> int:
        """How many of the rows before `number` are this learner's."""
        return -((self._shard.rank - number) // self._shard.count)

    def _slices(self, start: int, stop: int) -> Iterator[slice]:
        """Where this learner's rows among those numbers lie, oldest first."""
        start, stop = self._own(start), self._own(stop)
        while start < stop:
            place = start % self._places
            count = min(stop - start, self._places - place)
            yield slice(place, place + count)
            start += count

    def locate(self, draws: Tensor) -> Tensor:
        """The places of rows chosen uniformly by `draws`, which are large random integers."""
        return (draws % self._size + self._start) % self._places

    def gather(self, places: Tensor, out: Tensor) -> None:
        torch.index_select(self._rows, 0, places, out=out)

    def read(self, start: int, stop: int) -> Tensor:
        """A copy, on the CPU, of this learner's rows among those numbers."""
        places = torch.arange(self._own(start), self._own(stop), device=self._device) % self._places
        rows = torch.empty(len(places), self.row_bytes, dtype=torch.uint8, device=self._device)
        self.gather(places, rows)
        return rows.cpu()

    def read_priorities(self) -> Tensor:
        """Those of this learner's rows, oldest first, on the CPU."""
        assert self.priorities
        leaves = self.priorities.levels[0]
        parts = [leaves[places] for places in self._slices(self.first, self.written)]
        return torch.cat([leaves[:0], *parts]).cpu()

    def set_priorities(self, values: Tensor) -> None:
        """From those of every row held, oldest first."""
        assert self.priorities
        values, start = values[self.mine(self.first)], 0
        for places in self._slices(self.first, self.written):
            part = values[start : (start := start + places.stop - places.start)]
            self.priorities.fill(places, part)
