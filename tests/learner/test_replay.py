import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipring.algorithms import Algorithm
from slipring.data.fields import standard_fields
from slipring.data.layout import ObservationLayout, pack_columns
from slipring.data.schema import RowSchema
from slipring.data.stacking import Piece, Stacking
from slipring.learner import priorities
from slipring.learner.frames import FrameReplay, FrameStorage
from slipring.learner.replay import Replay, Shard

SIZES = st.lists(st.integers(0, 30), min_size=1, max_size=12)


def stamped(first, count):
    return torch.arange(first, first + count)[:, None].repeat(1, 3).view(torch.uint8)


def sample(replay, count):
    draws = torch.empty(count, dtype=torch.int64).random_(
        generator=torch.Generator().manual_seed(0)
    )
    batch = torch.empty(count, replay.row_bytes, dtype=torch.uint8)
    replay.gather(replay.locate(draws), batch)
    return batch


def draw(replay, count, exponent=0.5):
    index, weight = torch.zeros(count, dtype=torch.int64), torch.zeros(count)
    uniform = torch.rand(count, generator=torch.Generator().manual_seed(0))
    uniform[0], uniform[-1] = 0, 1 - 2**-24
    priorities.draw(index, weight, uniform, torch.tensor(exponent), *replay.priorities.levels)
    return index, weight


@given(st.integers(3, 40), SIZES, st.integers(1, 3), st.integers(0, 100))
def test_the_shards_hold_the_latest_rows_and_no_sample_mixes_two(capacity, sizes, shards, start):
    replays = [
        Replay(capacity, 24, "cpu", prioritized=True, shard=Shard(rank, shards))
        for rank in range(shards)
    ]
    for rank, replay in enumerate(replays):
        replay.start_at(written := start)
        for size in sizes:
            replay.add(stamped(written, size))
            written += size
            held = [n for n in list(range(start, written))[-capacity:] if n % shards == rank]
            assert replay.read(replay.first, written).view(torch.int64)[:, 0].tolist() == held
            assert replay.priorities.levels[-1].sum() == len(held)
            rows = sample(replay, 64).view(torch.int64).tolist() if held else []
            assert all(a == b == c and a in held for a, b, c in rows)


def test_sampling_is_uniform_over_a_part_filled_replay():
    replay = Replay(1000, 1, "cpu")
    replay.add(torch.arange(10, dtype=torch.uint8)[:, None])
    counts = sample(replay, 100_000).flatten().bincount()
    assert counts.tolist() == pytest.approx([10_000] * 10, rel=0.04)


def test_a_million_prioritised_draws_from_a_part_filled_replay_are_all_valid():
    replay = Replay(1_000_000, 24, "cpu", prioritized=True)
    replay.add(stamped(0, 33_333))
    replay.set_priorities(10 ** (12 * torch.rand(33_333, generator=torch.manual_seed(0)) - 6))
    index, weight = draw(replay, 1_000_000)
    assert index.min() >= 0 and index.max() < 33_333 and (weight > 0).all() and weight.max() == 1


@given(st.lists(st.floats(0, 100), min_size=1, max_size=70), st.sampled_from([70, 5000]))
def test_draws_follow_the_errors_and_weights_undo_that(errors, capacity):
    replay, errors = Replay(capacity, 24, "cpu", prioritized=True), torch.tensor(errors)
    replay.add(stamped(0, len(errors)))
    tree, wanted = replay.priorities, (errors.double() + 1e-6) ** 0.6
    priorities.reassess(torch.arange(len(errors)), errors, 0.6, tree.highest, tree.levels)
    index, weight = draw(replay, 2000)
    counts = index.bincount(minlength=len(errors))
    assert (counts - 2000 * wanted / wanted.sum()).abs().max() < 2.1
    expected = wanted[index] ** -0.5
    torch.testing.assert_close(weight, (expected / expected.max()).float())
    replay.add(stamped(0, 1))
    assert replay.read_priorities()[-1].item() == pytest.approx(
        max(1, wanted.max().item()), rel=1e-5
    )


def storage(kind):
    """Observations of four 16x16 pictures, beside three other bytes."""
    leaves = pack_columns({("a",): ((3,), "uint8"), ("b",): ((1024,), "uint8")})
    layout = ObservationLayout(leaves=leaves, actor=(0,), critic=(0,))
    schema = RowSchema(layout=layout, action_size=1, fields=standard_fields(Algorithm.fields))
    run = {"first axis": 256, "last axis": 1}.get(kind)
    stacking = Stacking(4, (Piece(3, 1027, run),)) if run else Stacking.whole(layout)
    return FrameStorage(schema=schema, stacking=stacking, reach=8 * stacking.depth)


KINDS = ["whole", "first axis", "last axis"]


def film(kind, steps, episode):
    """Two environments' rows, whose every new frame differs."""
    schema, stacking = storage(kind).schema, storage(kind).stacking
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(256, (steps, 2, schema.nbytes), dtype=torch.uint8, generator=generator)
    state, following = (schema.views(rows)[name] for name in ("state", "next_state"))
    for step in range(steps):
        old, new = (stacking.pieces[0].frames(x[step], stacking.depth) for x in (state, following))
        if step % episode:
            state[step] = following[step - 1]
        else:
            old[:, 1:] = old[:, :1]
        new[:, :-1] = old[:, 1:]
    return rows.flatten(0, 1)


@given(st.sampled_from(KINDS), st.integers(1, 60), SIZES, st.sampled_from([1, 3, 8, 50]))
def test_a_replay_of_frames_gives_back_the_rows_that_it_says_it_holds(
    kind, capacity, sizes, episode
):
    replay = FrameReplay(capacity, storage(kind), "cpu", prioritized=True)
    rows = film(kind, sum(sizes) // 2 + 1, episode)
    for size in sizes:
        promised, before = replay._first_after(size), replay.written
        replay.add(rows[replay.written : replay.written + size])
        held = rows[replay.first : replay.written]
        assert min(replay.first, before) <= promised
        assert torch.equal(replay.read(replay.first, replay.written), held)
        assert replay.priorities.levels[-1].sum() == len(held)
        if replay.written:
            assert (sample(replay, 16)[:, None] == held).all(2).any(1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_is_stored_once(kind):
    replay = FrameReplay(1000, stored := storage(kind), "cpu", prioritized=False)
    replay.add(film(kind, 1000, 10))
    held = replay._frames.nbytes + replay._rows.nbytes
    assert len(replay) == 1000
    assert held == stored.nbytes(1000) < 1000 * (1.2 * 1024 / stored.stacking.depth + 100)
