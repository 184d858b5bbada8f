"""Observations, masks and actions reach the network as they were meant."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from slipring import ConfigError, RunFailed, launch, load_policy, load_replay
from slipring.configs import AlgoConfig
from slipring.envs.spaces import observation_layout
from slipring.policies.images import as_image
from slipring.storage import checkpoints
from tests.counting import Counting, check_rows
from tests.runs import config


class Fixed(gymnasium.Env):
    """Always shows `value`, and pays the sum of the action."""

    def __init__(self, space, value, actions=None):
        self.observation_space, self.value = space, value
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.value, float(np.sum(action)), True, False, {}


def train(run_dir, *arguments, **keys):
    return launch(config(run_dir, lambda: Fixed(*arguments), mode="serial", **keys))


class Grid(gymnasium.Env):
    """Pays for naming the half that is lit."""

    action_space = spaces.Discrete(2)

    def __init__(self, high):
        self.observation_space, self.high = spaces.Box(0, high, (10, 10), np.uint8), high

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half, grid = self.np_random.integers(2), np.zeros((2, 5, 10), np.uint8)
        grid[self.half] = self.high
        self.grid = grid.reshape(10, 10)
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == self.half), True, False, {}


def test_a_grid_of_ones_learns_as_one_of_255s_does(tmp_path):
    keys = {"mode": "serial", "total_steps": 400, "epsilon": 0, "epsilon_steps": 100}
    states = []
    for high in (1, 255):
        summary = launch(config(tmp_path / str(high), Grid, {"high": high}, **keys))
        assert summary["mean_return"] == pytest.approx(1)
        states.append(next(checkpoints.readable(tmp_path / str(high))).state())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((8, 8, 12), (2, 0, 1)),
        ((12, 8, 8), (0, 1, 2)),
        ((8, 8, 111), (2, 0, 1)),
        ((9, 12, 3), (2, 0, 1)),
    ],
)
def test_a_board_is_convolved_over_its_squares(shape, order):
    (leaf,) = observation_layout(spaces.Box(0, 1, shape, np.uint8), AlgoConfig(), "env").leaves
    board = torch.rand(shape)
    assert torch.equal(as_image(leaf, board.reshape(1, -1))[0], board.permute(order))


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 3, 2)])
def test_conv_takes_floats_and_small_boards(run_dir, shape):
    train(run_dir, spaces.Box(0, 1, shape), np.zeros(shape, np.float32), encoder="conv")
    assert next(checkpoints.readable(run_dir)).state()["q.encoder.towers.0.0.weight"].ndim == 4


def test_conv_with_nothing_to_convolve_is_refused(run_dir):
    with pytest.raises(ConfigError, match=r"algo.encoder: conv needs an image"):
        launch(config(run_dir, "tasks:Echo", encoder="conv"))


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.0, 0.5])),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 256])),
        (spaces.Box(0, 9, (2,), np.int64), np.array([1.0, np.nan])),
        (spaces.MultiBinary(2), np.array([0.2, 1.0])),
        (spaces.Discrete(3), 3),
    ],
)
def test_a_value_that_its_space_cannot_hold_is_an_error_that_names_the_leaf(run_dir, space, value):
    with pytest.raises(RunFailed, match=r"observation 'arm' (has the value|is not one of)"):
        train(run_dir, spaces.Dict(arm=space), {"arm": value}, max_bad_share=0.05)


def test_whole_floats_under_an_integer_space_are_kept(run_dir):
    train(run_dir, spaces.Box(0, 255, (2,), np.uint8), np.array([3.0, 255.0]))
    assert load_replay(run_dir).state.unique(dim=0).tolist() == [[3, 255]]


def test_leaves_that_no_network_reads_are_ignored(run_dir, capfd):
    space = spaces.Dict(mission=spaces.Text(9), x=spaces.Box(0, 1, (1,)))
    value = {"mission": "go", "x": np.float32([0.5])}
    assert train(run_dir, space, value)["updates"] == 40
    assert "'mission' is not an array" in capfd.readouterr().err
    assert load_policy(run_dir)({"mission": ("go",), "x": value["x"][None]}).shape == (1,)


def test_an_integer_box_of_actions_trains_and_takes_each_value_alike(run_dir):
    task = spaces.Box(0, 1, (1,)), np.float32([0]), spaces.Box(-1, 2, (1,), np.int32)
    keys = {"learning_starts": 2000, "total_steps": 2600, "learning_rate": 0.02}
    train(run_dir, *task, initial_temperature=0.05, **keys)
    values, counts = load_replay(run_dir).reward[:2000].unique(return_counts=True)
    assert values.tolist() == [-1, 0, 1, 2] and counts.tolist() == pytest.approx([500] * 4, abs=70)
    assert load_policy(run_dir)(np.zeros((1, 1))).tolist() == [[2]]


class OldVector(SyncVectorEnv):
    """Gives last observations under the name that Gymnasium 0.29 did."""

    def __init__(self, num_envs):
        super().__init__([Counting] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)

    def step(self, actions):
        *results, info = super().step(actions)
        return *results, {k.replace("final_obs", "final_observation"): v for k, v in info.items()}


def test_final_observation_is_the_true_last_one(run_dir):
    keys = {"mode": "serial", "actor_obs_groups": ["x"]}
    assert launch(config(run_dir, OldVector, **keys))["rows_skipped"] == 0
    assert len(check_rows(load_replay(run_dir))) == 4


class Board(gymnasium.Env):
    """Half of its moves are illegal, and pay the most."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), x=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(4)

    def __init__(self, stuck_at=None):
        self.stuck_at, self.steps = stuck_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.permutation(np.int8([0, 0, 1, 1])) * (
            self.steps != self.stuck_at
        )
        return {"action_mask": self.mask, "x": np.float32([0])}, {}

    def step(self, action):
        reward, self.steps = float(not self.mask[action]), self.steps + 1
        return self.reset()[0], reward, False, self.steps % 9 == 0, {}


class Maskable(gymnasium.ObservationWrapper):
    """In the manner of sb3-contrib's MaskablePPO."""

    def __init__(self):
        super().__init__(Board())
        self.observation_space = Board.observation_space["x"]

    def observation(self, observation):
        return observation["x"]

    def action_masks(self):
        return self.env.mask


@pytest.mark.parametrize("factory", [Board, Maskable])
def test_a_mask_in_the_observation_or_from_a_method_is_the_mask(run_dir, factory):
    summary = launch(config(run_dir, factory, mode="serial", eval_interval=100))
    assert summary["eval_return"] == 0 and not load_replay(run_dir).reward.any()


def test_a_live_state_that_allows_nothing_is_an_error(run_dir):
    with pytest.raises(RunFailed, match="environment 0: the action_mask allows no action"):
        launch(config(run_dir, Board, {"stuck_at": 20}, mode="serial", max_bad_share=0.05))
