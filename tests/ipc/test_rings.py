import multiprocessing
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipring.data.scores import RecentScore
from slipring.ipc.arena import Arena
from slipring.ipc.inference_ring import InferenceRings, RequestReader, RequestWriter
from slipring.ipc.ingress import IngressReader, IngressRing, IngressWriter
from slipring.ipc.linux import Doorbell
from slipring.ipc.weight_board import WeightBoard, WeightReader, WeightWriter

SPAWN = multiprocessing.get_context("spawn")


def stamped(first, count, words=1):
    """Rows with their number in every word."""
    return np.arange(first, first + count).repeat(words).reshape(count, words).view(np.uint8)


@given(
    st.integers(1, 4),
    st.integers(1, 5),
    st.lists(
        st.integers(0, 7) | st.sampled_from(["read", "flush", "writer", "reader"]), max_size=80
    ),
)
def test_ingress_gives_each_published_row_once_through_any_restarts(depth, slot_rows, script):
    ring, bell = IngressRing(*[Arena()] * 2, depth, slot_rows, 8), Doorbell()
    writer, reader = IngressWriter(ring, bell), IngressReader(ring, bell)
    offered, received = 0, []

    def read():
        if (slot := reader.peek()) is not None:
            received.extend(slot.rows.view(np.int64).ravel().tolist())
            reader.release(slot)
        return slot is not None

    for action in script:
        if action == "read":
            read()
        elif action == "flush":
            writer.flush()
        elif action == "writer":
            writer, offered = IngressWriter(ring, bell), ring.counts().rows_published
        elif action == "reader":
            reader.peek()
            reader = IngressReader(ring, bell)
        elif writer.push():
            writer.offer(stamped(offered, action), steps=action)
            offered += action
        assert 0 <= ring.counts().slots_filled <= depth
        assert reader.steps <= len(received)
    while not writer.flush() or reader.peek():
        assert read()
    assert received == list(range(offered))
    assert reader.steps == writer.steps


def test_steps_without_rows_still_reach_the_reader():
    ring, bell = IngressRing(*[Arena()] * 2, 1, 4, 8), Doorbell()
    writer = IngressWriter(ring, bell)
    writer.offer(stamped(0, 0), steps=3, version=7, score=(score := RecentScore(2.5, 0.0, True)))
    assert writer.flush()
    slot = IngressReader(ring, bell).peek()
    assert (len(slot.rows), slot.steps, slot.version, slot.score) == (0, 3, 7, score)


def write_rows(ring, own, peer):
    writer = IngressWriter(ring, peer)
    for first in range(ring.counts().rows_published, 2**40, 5):
        writer.offer(stamped(first, 5, words=512))
        while not writer.push():
            own.wait(1)


def test_rows_from_a_writer_that_is_killed_again_and_again_are_whole():
    ring, bell, own = IngressRing(*[Arena()] * 2, 3, 7, 4096), Doorbell(), Doorbell()
    reader, count = IngressReader(ring, bell), 0
    for _ in range(4):
        writer = SPAWN.Process(target=write_rows, args=(ring, bell, own), daemon=True)
        writer.start()
        for _ in range(500):
            while (slot := reader.peek()) is None:
                own.wait(1)
            assert (slot.rows == stamped(count, 7, words=512)).all()
            count += 7
            reader.release(slot)
        writer.kill()
        writer.join()


@given(
    st.lists(st.tuples(st.sampled_from(["ask", "look", "answer", "restart"]), st.integers(0, 2)))
)
def test_an_answer_always_belongs_to_the_latest_request(script):
    rings, bell = InferenceRings(*[Arena()] * 2, [[2, 1], [3]], 1, 1), Doorbell()
    askers, server = (
        [RequestWriter(rings, slot, bell) for slot in range(3)],
        RequestReader(rings, [bell] * 2),
    )
    waiting, taken = {}, None
    for number, (action, slot) in enumerate([*script, *[("answer", 0), ("look", 0)] * 2], 1):
        if action == "restart":
            askers[slot] = RequestWriter(rings, slot, bell)
            waiting.pop(slot, None)
        elif action == "ask" and slot not in waiting:
            askers[slot].request[:] = waiting[slot] = number
            askers[slot].ask()
        elif action == "look" and taken is None and (pending := server.pending()):
            taken = pending, -server.requests(pending).astype(np.float32)
        elif action == "answer" and taken:
            server.answer(*taken, version=5)
            taken = None
        for slot, asked in list(waiting.items()):
            if askers[slot].answer() is not None:
                assert askers[slot].answer() == 5 and (askers[slot].answers == -asked).all()
                del waiting[slot]
    assert not waiting


def publish_forever(board):
    writer = WeightWriter(board)
    for version in range(1, 2**24):
        writer.draft()[:] = version
        writer.publish(version)
        time.sleep(version % 3 * 1e-5)


def test_weights_are_never_torn_even_by_a_killed_writer():
    board = WeightBoard(Arena(), 200_000)
    reader, weights, versions = WeightReader(board), np.zeros(200_000, np.float32), []
    assert reader.read(weights) is None
    writer = SPAWN.Process(target=publish_forever, args=(board,), daemon=True)
    writer.start()
    while len(versions) < 300:
        if (version := reader.read(weights)) is not None:
            assert (weights == version).all()
            versions.append(version)
    writer.kill()
    writer.join()
    assert versions == sorted(set(versions))
    version = WeightReader(board).read(weights)
    assert (weights == version).all()


@pytest.mark.timeout(20)
def test_a_ring_before_the_wait_is_not_missed():
    bell = Doorbell()
    bell.ring()
    bell.wait(3600)
    began = time.monotonic()
    bell.wait(0.05)
    assert time.monotonic() - began >= 0.05
