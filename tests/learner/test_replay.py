import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipring.learner.replay import Replay


@given(st.integers(1, 12), st.lists(st.integers(1, 30), min_size=1, max_size=12))
def test_the_replay_holds_the_latest_rows_and_no_sample_mixes_two(capacity, sizes):
    replay, written = Replay(capacity, 24, "cpu"), 0
    batch, generator = torch.empty(64, 24, dtype=torch.uint8), torch.Generator().manual_seed(0)
    for size in sizes:
        replay.add(torch.arange(written, written + size)[:, None].repeat(1, 3).view(torch.uint8))
        written += size
        held = list(range(written))[-capacity:]
        assert torch.cat(list(replay.since(0))).view(torch.int64)[:, 0].tolist() == held
        replay.sample(batch, generator)
        assert all(a == b == c and a in held for a, b, c in batch.view(torch.int64).tolist())


def test_sampling_is_uniform_over_a_part_filled_replay():
    replay, batch = Replay(1000, 1, "cpu"), torch.empty(100_000, 1, dtype=torch.uint8)
    replay.add(torch.arange(10, dtype=torch.uint8)[:, None])
    replay.sample(batch, torch.Generator().manual_seed(0))
    assert batch.flatten().bincount().tolist() == pytest.approx([10_000] * 10, rel=0.04)
