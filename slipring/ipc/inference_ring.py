"""Inference slots: each collector has a ring of them, one for each group of its environments.

    idle (asked == answered) --ask--> pending (asked > answered) --answer--> idle

Only the collector writes `asked` and the request; only the server writes `answered`, the actions
and the version. Each writes its payload, fences, and then moves its counter, so a slot has one
writer at a time and needs no lock. All state is in the counters, so either side may be killed and
replaced. A new collector asks under a higher number: a late answer to its predecessor does not
match, and the server answers again.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from slipring.ipc.arena import Arena, Fence
from slipring.ipc.linux import Doorbell


class InferenceRings:
    """Every collector's slots, side by side so that one comparison finds the pending ones."""

    def __init__(
        self, arena: Arena, groups: Sequence[Sequence[int]], request_size: int, action_size: int
    ) -> None:
        """`groups[c]` lists the rows in each slot of collector c."""
        sizes = [size for collector in groups for size in collector]
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        self.rows = [slice(*edge) for edge in edges]
        self.owners = [index for index, collector in enumerate(groups) for _ in collector]
        self.asked = arena.reserve((len(sizes),), "int64")
        self.answered = arena.reserve((len(sizes),), "int64")
        self.versions = arena.reserve((len(sizes),), "int64")
        self.requests = arena.reserve((sum(sizes), request_size), "float32")
        self.actions = arena.reserve((sum(sizes), action_size), "float32")

    def slots_of(self, collector: int) -> list[int]:
        return [slot for slot, owner in enumerate(self.owners) if owner == collector]

    def in_flight(self, collector: int) -> int:
        return int((self.asked.array() != self.answered.array())[self.slots_of(collector)].sum())


class Asker:
    """The collector's end of one slot. Fill `request`, `ask`, and read `actions` once answered."""

    def __init__(self, rings: InferenceRings, slot: int, server: Doorbell) -> None:
        self.request = rings.requests.array()[rings.rows[slot]]
        self.actions = rings.actions.array()[rings.rows[slot]]
        self._asked, self._answered = rings.asked.array(), rings.answered.array()
        self._versions = rings.versions.array()
        self._slot, self._server, self._fence = slot, server, Fence()
        self._number = int(self._asked[slot])

    def ask(self) -> None:
        self._number += 1
        self._fence()
        self._asked[self._slot] = self._number
        self._server.ring()

    def answer(self) -> int | None:
        """The policy version behind `actions`, or None while the request is pending."""
        if self._answered[self._slot] != self._number:
            return None
        self._fence()
        return int(self._versions[self._slot])


class Answerer:
    """The server's end of every slot."""

    def __init__(self, rings: InferenceRings, collectors: Sequence[Doorbell]) -> None:
        self._requests, self._actions = rings.requests.array(), rings.actions.array()
        self._asked, self._answered = rings.asked.array(), rings.answered.array()
        self._versions = rings.versions.array()
        self._rows, self._fence = rings.rows, Fence()
        self._bells = [collectors[owner] for owner in rings.owners]
        self._numbers = self._asked.copy()

    def pending(self) -> list[int]:
        """The slots that wait for an answer."""
        self._numbers[:] = self._asked
        self._fence()
        return (self._numbers != self._answered).nonzero()[0].tolist()

    def requests(self, slots: Sequence[int]) -> np.ndarray:
        """The rows of `slots`, in order. For one slot, a view that lasts until it is answered."""
        parts = [self._requests[self._rows[slot]] for slot in slots]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def answer(self, slots: Sequence[int], actions: np.ndarray, version: int) -> None:
        start = 0
        for slot in slots:
            rows = self._rows[slot]
            end = start + rows.stop - rows.start
            self._actions[rows] = actions[start:end]
            self._versions[slot] = version
            self._fence()
            self._answered[slot] = self._numbers[slot]
            start = end
        # Ringing can hand this core to a collector, so every answer is written first.
        for bell in dict.fromkeys(self._bells[slot] for slot in slots):
            bell.ring()
