"""The replay: a ring of packed rows on the learner's device."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Replay:
    """Row number n, counted over the run, lies at `n % capacity`.

    Only the learner's thread adds and samples, in order on one stream, so no sample is torn.
    """

    def __init__(self, capacity: int, row_bytes: int, device: torch.device | str) -> None:
        # Left empty so that host pages are touched only as they fill.
        self._rows = torch.empty(capacity, row_bytes, dtype=torch.uint8, device=device)
        self.capacity = capacity
        self.written = 0
        # The oldest row that a save, on its own thread, has yet to read.
        self.needed_from: int | None = None

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def can_add(self, count: int) -> bool:
        """Whether `count` more rows would spare those that a save still needs."""
        needed = self.needed_from
        return needed is None or self.written + count - self.capacity <= needed

    def add(self, rows: Tensor) -> None:
        """Copy in `[N, bytes]` from any device. The source is free again on return."""
        start, self.written = 0, self.written + len(rows)
        kept = rows[-self.capacity :]
        for part in self.since(self.written - len(kept)):
            part.copy_(kept[start : start + len(part)])
            start += len(part)

    def since(self, number: int) -> Iterator[Tensor]:
        """Views of the rows still held from row `number` on, oldest first."""
        number = max(number, self.written - self.capacity)
        while number < self.written:
            start = number % self.capacity
            part = self._rows[start : start + self.written - number]
            number += len(part)
            yield part

    def sample(self, out: Tensor, generator: torch.Generator) -> None:
        """Fill `out`, `[B, bytes]`, with rows drawn uniformly with replacement."""
        index = torch.randint(len(self), out.shape[:1], generator=generator, device=out.device)
        torch.index_select(self._rows, 0, index, out=out)
