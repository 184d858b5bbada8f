"""The slot protocol on a make-believe device, whose copies complete late and out of order."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipring.data.arrays import Arrays
from slipring.ipc.arena import Arena
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.inference_ring import InferenceRings, RequestReader, RequestWriter
from slipring.ipc.ingress import IngressReader, IngressRing, IngressWriter
from slipring.ipc.linux import Doorbell


class Device(Arrays):
    """Work goes to the `current` stream, and happens only when that stream is run."""

    def __init__(self):
        self.streams, self.current, self.arrays = {}, None, self
        self.reserve = Arena().reserve

    def on(self, name):
        self.current = self.streams.setdefault(name, deque())

    def put(self, target, value):
        self.current.append(lambda: np.copyto(target, value) or True)

    def run(self, name):
        """One item."""
        stream = self.streams.get(name)
        return bool(stream and stream[0]() and stream.popleft())

    def mark(self):
        return Event(self)

    def marker(self):
        return self.mark


class Event:
    def __init__(self, device):
        self.device, self.latest = device, []
        device.current.append(lambda: self.latest.append(True) or True)

    def query(self):
        return bool(self.latest)

    def synchronize(self):
        while not self.latest:
            assert any([self.device.run(name) for name in self.device.streams])  # noqa: C419


@settings(max_examples=200)
@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.lists(
        st.integers(1, 6) | st.sampled_from(["flush", "read", "kill", *["writer", "a", "b"] * 2]),
        max_size=90,
    ),
)
def test_ingress_rows_arrive_whole_and_once(depth, slot_rows, script):
    device, bell = Device(), Doorbell()
    ring, releases = IngressRing(Arena(), device, depth, slot_rows, 8), DeferredActions(device.mark)
    writer, reader = (
        IngressWriter(ring, bell, DeferredActions(device.mark)),
        IngressReader(ring, bell, releases),
    )
    offered, copies = 0, []

    def read():
        releases.settle(wait=False)
        if slot := reader.peek():
            # Two streams in turn, so that a later copy may complete before an earlier one.
            device.on("ab"[len(copies) % 2])
            copies.append(np.zeros_like(slot.rows))
            device.put(copies[-1], slot.rows)
            reader.release(slot)

    for action in script:
        device.on("writer")
        if action == "read":
            read()
        elif action == "flush":
            writer.flush()
        elif action == "kill":
            device.current.clear()
            writer = IngressWriter(ring, bell, DeferredActions(device.mark))
            offered = ring.counts().rows_published
        elif isinstance(action, str):
            device.run(action)
        elif writer.push():
            writer.offer(np.arange(offered, offered + action)[:, None].view(np.uint8), action)
            offered += action
    while device.on("writer") or not writer.flush() or reader.peek():
        read()
        releases.settle(wait=True)
    releases.settle(wait=True)
    assert [n for rows in copies for n in rows.view(np.int64)[:, 0]] == list(range(offered))


@settings(max_examples=200)
@given(st.lists(st.sampled_from([0, 1, "serve", "run 0", "run 1", "run server"]), max_size=120))
def test_an_action_always_answers_its_own_request(script):
    device, bell = Device(), Doorbell()
    rings = InferenceRings(Arena(), device, [[2], [1]], 1, 1)
    queued, server = (
        [DeferredActions(device.mark) for _ in range(2)],
        RequestReader(rings, [bell] * 2),
    )
    askers = [RequestWriter(rings, slot, bell, queued[slot]) for slot in (0, 1)]
    asked, taken = {}, []
    for number, action in enumerate([*script, 0, 1, "settle", "serve", 0, 1], 1):
        for pending in queued:
            pending.settle(wait=action == "settle")
        if action == "serve":
            device.on("server")
            for slot in server.pending():
                requests = server.requests([slot])
                device.put(result := np.zeros(requests.shape, np.float32), requests)
                server.answer([slot], result, 0)
        elif isinstance(action, str):
            device.run(action[4:])
        elif device.on(str(action)) or action not in asked:
            device.put(askers[action].request, np.uint8(number))
            askers[action].ask()
            asked[action] = number
        elif askers[action].answer() is not None:
            device.put(actions := np.zeros_like(askers[action].answers), askers[action].answers)
            taken.append((actions, asked.pop(action)))
    while any([device.run(name) for name in device.streams]):  # noqa: C419
        pass
    assert len(taken) >= 2 and all((actions == number).all() for actions, number in taken)


def test_nothing_behind_a_failed_check_is_published():
    device, done = Device(), []
    device.on("only")
    pending = DeferredActions(device.mark)
    for action in (lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        pending.then(action)
    with pytest.raises(ZeroDivisionError):
        pending.settle(wait=True)
    pending.settle(wait=True)
    assert done == [1]
