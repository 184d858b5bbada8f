"""Inference slots: each collector has a ring of them, one for each group of its environments.

    idle (asked == answered) --ask--> pending (asked > answered) --answer--> idle

Only the collector writes `asked` and the request; only the server writes `answered`, the answers
and the version. Each writes its payload, fences, and then moves its counter, so a slot has one
writer at a time and needs no lock. All state is in the counters, so either side may be killed and
replaced. A new collector asks under a higher number: a late answer to its predecessor does not
match, and the server answers again.

In device memory a write is only queued, so the writer moves its counter once the write is complete.
No process waits for another's CUDA event, which would never complete if its recorder were killed.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from slipring.data.arrays import Array
from slipring.ipc.arena import Arena, Fence, Memory
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.linux import Doorbell


class InferenceRings:
    """Every collector's slots, side by side so that one comparison finds the pending ones."""

    def __init__(
        self,
        arena: Arena,
        memory: Memory,
        groups: Sequence[Sequence[int]],
        request_bytes: int,
        answer_width: int,
    ) -> None:
        """`groups[c]` lists the rows in each slot of collector c."""
        sizes = [size for collector in groups for size in collector]
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.rows = [slice(*edge) for edge in edges]
        self.owners = [index for index, collector in enumerate(groups) for _ in collector]
        self.asked = arena.reserve((len(sizes),), "int64")
        self.answered = arena.reserve((len(sizes),), "int64")
        self.versions = arena.reserve((len(sizes),), "int64")
        # On the monotonic clock, which all processes share.
        self.asked_at = arena.reserve((len(sizes),), "float64")
        self.memory = memory
        self.requests = memory.reserve((sum(sizes), request_bytes), "uint8")
        self.answers = memory.reserve((sum(sizes), answer_width), "float32")

    def slots_of(self, collector: int) -> list[int]:
        return [slot for slot, owner in enumerate(self.owners) if owner == collector]

    def in_flight(self, collector: int) -> int:
        return int((self.asked.array() != self.answered.array())[self.slots_of(collector)].sum())


class RequestWriter:
    """The collector's end of one slot. Fill `request`, `ask`, and read `answers` once answered."""

    def __init__(
        self,
        rings: InferenceRings,
        slot: int,
        server: Doorbell,
        pending: DeferredActions | None = None,
    ) -> None:
        """A request goes out when `pending` has settled the work that writes it."""
        self._pending = pending or DeferredActions()
        self.request = rings.requests.array()[rings.rows[slot]]
        self.answers = rings.answers.array()[rings.rows[slot]]
        self._asked, self._answered = rings.asked.array(), rings.answered.array()
        self._versions = rings.versions.array()
        self._slot, self._server, self._fence = slot, server, Fence()
        self._number, self._asked_at = int(self._asked[slot]), rings.asked_at.array()
        self.arrays = rings.memory.arrays

    def ask(self) -> None:
        self._number += 1
        self._pending.then(partial(self._announce, self._number))

    def _announce(self, number: int) -> None:
        self._asked_at[self._slot] = time.monotonic()
        self._fence()
        self._asked[self._slot] = number
        self._server.ring()

    def answer(self) -> int | None:
        """The policy version behind `answers`, or None while the request is pending."""
        if self._answered[self._slot] != self._number:
            return None
        self._fence()
        return int(self._versions[self._slot])


class RequestReader:
    """The server's end of every slot."""

    def __init__(self, rings: InferenceRings, collectors: Sequence[Doorbell]) -> None:
        self._requests, self._answers = rings.requests.array(), rings.answers.array()
        self._asked, self._answered = rings.asked.array(), rings.answered.array()
        self._versions = rings.versions.array()
        self._rows, self._fence = rings.rows, Fence()
        self._bells = [collectors[owner] for owner in rings.owners]
        self._numbers, self._asked_at = self._asked.copy(), rings.asked_at.array()
        self.arrays = rings.memory.arrays
        self._mark = self.arrays.marker()
        # Seconds from the latest requests to their answers.
        self.latencies: deque[float] = deque(maxlen=4096)

    def pending(self) -> list[int]:
        """The slots that wait for an answer."""
        self._numbers[:] = self._asked
        self._fence()
        return (self._numbers != self._answered).nonzero()[0].tolist()

    def requests(self, slots: Sequence[int]) -> Array:
        """The rows of `slots`, in order. For one slot, a view that lasts until it is answered."""
        parts = [self._requests[self._rows[slot]] for slot in slots]
        return parts[0] if len(parts) == 1 else self.arrays.xp.concatenate(parts)

    def answer(self, slots: Sequence[int], answers: Array, version: int) -> None:
        start = 0
        for slot in slots:
            rows = self._rows[slot]
            end = start + rows.stop - rows.start
            self.arrays.put(self._answers[rows], answers[start:end])
            start = end
        if self._mark:
            self._mark().synchronize()
        now = time.monotonic()
        for slot in slots:
            self._versions[slot] = version
            self.latencies.append(now - self._asked_at[slot])
            self._fence()
            self._answered[slot] = self._numbers[slot]
        # Ringing can hand this core to a collector, so every answer is written first.
        for bell in dict.fromkeys(self._bells[slot] for slot in slots):
            bell.ring()
