"""A collector's replay ingress: a ring of slots of packed rows, read by the learner.

    free --writer fills it--> published (head moves) --reader copies it--> free (tail moves)

Only the writer moves `head` and only the reader moves `tail`, each after a fence, with
`tail <= head <= tail + depth`. One store publishes or frees a slot, so a process killed at any
point leaves no torn slot visible and no slot to be read twice. A full ring refuses; it never drops.

Entry k of the ledger holds the running totals after k slots. It has one entry more than the ring
has slots, so that those at `head` and `tail` are never being written and a replacement for either
side can start from them.

Where copies are only queued, each side works ahead at a position of its own, and moves its counter
once the copy is complete. A peer cannot wait for an event instead: a killed process may leave its
queued work undone.
"""

from functools import partial
from typing import NamedTuple

from slipring.data.arrays import Array
from slipring.data.scores import RecentScore
from slipring.ipc.arena import Arena, Fence, Memory
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.linux import Doorbell

_HEAD, _TAIL, _TAKEN, _SKIPPED = range(4)
_ROWS, _STEPS, _RELABELLED = range(3)
# Whether a slot has a score, whether that has a success rate, and whether it is complete.
_SCORED, _RATED, _COMPLETE = 1, 2, 4


class Counts(NamedTuple):
    """Totals over the life of a ring, through any restarts, without relabelled rows."""

    steps_taken: int
    rows_skipped: int
    rows_published: int
    rows_released: int
    slots_filled: int


class Slot(NamedTuple):
    """The contents of one published ingress slot."""

    # `[rows, bytes]`, a view that lasts until the slot is released.
    rows: Array
    # Environment steps that the slot accounts for. An n-step window delays their rows.
    steps: int
    # The oldest policy version that acted in those steps; -1 when all were random.
    version: int
    # Of all the writer's environments, where it has changed with these steps.
    score: RecentScore | None
    # How many of the rows repeat a step, with another goal.
    relabelled: int = 0


class IngressRing:
    """The shared arrays of one collector's replay ingress."""

    def __init__(
        self, arena: Arena, memory: Memory, depth: int, slot_rows: int, row_bytes: int
    ) -> None:
        self.depth, self.slot_rows, self.memory = depth, slot_rows, memory
        self.counters = arena.reserve((4,), "int64")
        # Rows, steps and relabelled rows so far; then the last slot's version and score flags.
        self.ledger = arena.reserve((depth + 1, 5), "int64")
        self.scores = arena.reserve((depth, 2), "float64")
        self.slots = memory.reserve((depth, slot_rows, row_bytes), "uint8")

    def counts(self) -> Counts:
        """Exact for a side that is at rest, and otherwise a moment old."""
        head, tail, taken, skipped = self.counters.array().tolist()
        rows = [entry[_ROWS] - entry[_RELABELLED] for entry in self.ledger.array().tolist()]
        return Counts(taken, skipped, rows[head % len(rows)], rows[tail % len(rows)], head - tail)


class _End:
    def __init__(
        self, ring: IngressRing, peer: Doorbell, own_counter: int, pending: DeferredActions | None
    ) -> None:
        self._pending = pending or DeferredActions()
        self._depth, self._peer, self._fence = ring.depth, peer, Fence()
        self._counters, self._ledger = ring.counters.array(), ring.ledger.array()
        self._scores, self._slots = ring.scores.array(), ring.slots.array()
        self._own, self._position = own_counter, int(self._counters[own_counter])
        totals = self._ledger[self._position % (ring.depth + 1)]
        self._rows, self._relabelled = int(totals[_ROWS]), int(totals[_RELABELLED])
        # Steps that have passed this end, through any restarts.
        self.steps = int(totals[_STEPS])

    def _advance(self) -> None:
        self._position += 1
        self._pending.then(partial(self._announce, self._position))

    def _announce(self, position: int) -> None:
        self._fence()
        self._counters[self._own] = position
        self._peer.ring()


class IngressWriter(_End):
    """The collector's end of an ingress ring.

    `offer` one step's rows, then `push` until it returns true.
    """

    def __init__(
        self, ring: IngressRing, learner: Doorbell, pending: DeferredActions | None = None
    ) -> None:
        super().__init__(ring, learner, _HEAD, pending)
        self._put = ring.memory.arrays.put
        self._slot_rows, self._filled = ring.slot_rows, 0
        self._waiting = self._slots[0, :0]
        self._offered_steps = self._published_steps = self.steps
        self._version, self._waiting_relabelled = -1, 0
        self._score: RecentScore | None = None

    def count(self, steps: int, skipped: int) -> None:
        """Record steps as soon as they are taken, so that a crash's cost is known."""
        self._counters[_TAKEN] += steps
        if skipped:
            self._counters[_SKIPPED] += skipped

    def offer(
        self,
        rows: Array,
        steps: int = 0,
        version: int = -1,
        score: RecentScore | None = None,
        relabelled: int = 0,
    ) -> None:
        """Queue `rows`, the `relabelled` ones last. They must not change until `push` is true."""
        assert not len(self._waiting)
        self._waiting, self._waiting_relabelled = rows, relabelled
        self._offered_steps += steps
        self._version = version if self._version < 0 else self._version
        self._score = score or self._score
        if not len(rows):
            self.steps = self._offered_steps

    def push(self) -> bool:
        """Copy queued rows into slots, publishing each full one. False while the ring is full."""
        self._pending.settle(wait=False)
        while len(self._waiting):
            if not self._has_room():
                self._pending.settle(wait=True)
                return False
            part = self._waiting[: self._slot_rows - self._filled]
            self._put(self._slots[self._position % self._depth, self._filled :][: len(part)], part)
            self._filled += len(part)
            self._waiting = self._waiting[len(part) :]
            if (copied := self._waiting_relabelled - len(self._waiting)) > 0:
                self._relabelled += copied
                self._waiting_relabelled -= copied
            if not len(self._waiting):
                # A step that is split over slots counts with the last of them.
                self.steps = self._offered_steps
            if self._filled == self._slot_rows:
                self._publish()
        return True

    def flush(self) -> bool:
        """Publish everything offered so far. False while the ring is full."""
        if not self.push():
            return False
        if self._holds_any() and self._has_room():
            self._publish()
        self._pending.settle(wait=True)
        return not self._holds_any()

    def _holds_any(self) -> bool:
        return bool(self._filled or self._score or self.steps != self._published_steps)

    def _has_room(self) -> bool:
        room = bool(self._position - self._counters[_TAIL] < self._depth)
        self._fence()
        return room

    def _publish(self) -> None:
        self._rows += self._filled
        scored = 0
        if score := self._score:
            self._scores[self._position % self._depth] = score.mean_return, score.success_rate or 0
            scored = (
                _SCORED | _RATED * (score.success_rate is not None) | _COMPLETE * score.complete
            )
        entry = (self._rows, self.steps, self._relabelled, self._version, scored)
        self._ledger[(self._position + 1) % (self._depth + 1)] = entry
        self._score = None
        self._filled, self._version, self._published_steps = 0, -1, self.steps
        self._advance()


class IngressReader(_End):
    """The learner's end of an ingress ring: `peek` at a slot, copy it, and `release` it."""

    def __init__(
        self, ring: IngressRing, collector: Doorbell, pending: DeferredActions | None = None
    ) -> None:
        super().__init__(ring, collector, _TAIL, pending)

    def peek(self) -> Slot | None:
        """The oldest published slot."""
        if self._counters[_HEAD] == self._position:
            return None
        self._fence()
        entry = self._ledger[(self._position + 1) % (self._depth + 1)]
        rows, steps, relabelled, version, scored = entry.tolist()
        index, score = self._position % self._depth, None
        if scored:
            mean, rate = self._scores[index].tolist()
            score = RecentScore(mean, rate if scored & _RATED else None, bool(scored & _COMPLETE))
        filled = self._slots[index, : rows - self._rows]
        return Slot(filled, steps - self.steps, version, score, relabelled - self._relabelled)

    def release(self, slot: Slot) -> None:
        """Free the slot once the work queued so far, which reads it, is complete."""
        self._rows += len(slot.rows)
        self._relabelled += slot.relabelled
        self.steps += slot.steps
        self._advance()
