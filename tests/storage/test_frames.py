"""Stacks of frames, from an environment to the disk and back."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from slipring import launch, load_replay
from slipring.configs import AlgoConfig, EnvConfig
from slipring.envs.probe import probe
from slipring.storage import checkpoints, segments
from tests.runs import assert_steps_add_up, config

SIDE = 24


def picture(number, *channels):
    return np.random.default_rng(number).integers(256, size=(SIDE, SIDE, *channels), dtype=np.uint8)


class Noise(gymnasium.Env):
    """Pictures that no compressor shrinks. The reward is the newest one's number."""

    action_space = spaces.Discrete(2)

    def __init__(self, *channels):
        self.channels = channels
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, *channels), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = 100 * int(self.np_random.integers(10**5))
        return picture(self.number, *self.channels), {}

    def step(self, action):
        self.number += 1
        return picture(self.number, *self.channels), self.number, self.number % 100 == 50, False, {}


def stacked(kind="first", channels=()):
    env = Noise(*channels)
    if kind != "none":
        env = FrameStackObservation(env, 4)
    if kind == "last":
        space = spaces.Box(0, 255, (SIDE, SIDE, 4 * int(np.prod(channels))), np.uint8)
        env = TransformObservation(env, lambda x: np.moveaxis(x, 0, 2).reshape(space.shape), space)
    return env


@pytest.mark.parametrize("channels", [[], [3]])
@pytest.mark.parametrize("kind", ["first", "last", "none"])
def test_a_stack_is_recognised_by_its_steps(kind, channels):
    env = EnvConfig(factory=f"{__name__}:stacked", kwargs={"kind": kind, "channels": channels})
    stacking = probe(env, AlgoConfig()).stacking
    assert stacking.depth == (1 if kind == "none" else 4)
    assert stacking.frame_bytes == SIDE**2 * np.prod(channels)


def assert_rows_are_exact(batch):
    for row in map(batch.__getitem__, range(len(batch))):
        newest, first = int(row.reward), int(row.reward) // 100 * 100
        frames = np.stack([picture(max(first, newest - age)) for age in range(4, -1, -1)])
        assert np.array_equal(row.state, frames[:4]) and np.array_equal(row.next_state, frames[1:])


def test_frames_are_on_disk_once_and_come_back_exactly_through_a_resume(run_dir, monkeypatch):
    monkeypatch.setattr(segments, "CHUNK_BYTES", 100_000)
    keys = {"mode": "serial", "replay_capacity": 500, "learning_starts": 380, "total_steps": 400}
    launch(config(run_dir, stacked, **keys))
    (path,) = run_dir.glob("checkpoints/replay/*")
    assert path.stat().st_size < 1.2 * 400 * SIDE**2
    before = load_replay(run_dir)
    # So that the next save writes all that the learner restored.
    monkeypatch.setattr("slipring.learner.saver.CheckpointSaver._is_on_disk", lambda *_: False)
    launch(run_dir, ["training.total_steps=560"], resume=True)
    after = load_replay(run_dir)
    assert len(after) == 500 and torch.equal(after.state[:340], before.state[60:])
    assert_rows_are_exact(after)


def test_damage_to_compressed_rows_costs_their_block(run_dir, monkeypatch):
    monkeypatch.setattr(segments, "WINDOW_BITS", 18)
    launch(config(run_dir, stacked, mode="serial", learning_starts=200, replay_capacity=190))
    (segment,) = next(checkpoints.readable(run_dir)).segments
    content = bytearray((path := run_dir / "checkpoints/replay" / segment.file).read_bytes())
    content[segment.compressed_bytes[0] + 9] ^= 1
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=f"{segment.block_rows} of the 190 rows"):
        assert_rows_are_exact(batch := load_replay(run_dir))
    assert len(batch) == 190 - segment.block_rows


def test_a_run_without_its_replay_fills_it_again_before_it_updates(run_dir):
    launch(config(run_dir, mode="serial", save_replay=False, prioritized=True))
    assert not list(run_dir.glob("checkpoints/replay/*")) and not len(load_replay(run_dir))
    summary = launch(
        run_dir, ["training.total_steps=400", "training.save_replay=true"], resume=True
    )
    assert (summary["updates"], summary["updates_skipped"], summary["rows_lost"]) == (90, 10, 0)
    assert len(load_replay(run_dir)) == 200
    assert_steps_add_up(summary)
