import json

import numpy as np
import pytest
import torch

from slipring import ConfigError, launch, load_policy, load_replay
from slipring.envs.spaces import read_actions
from tests.runs import config
from tests.tasks import SPACES


def test_warm_up_exploration_and_the_loaded_policy_share_one_mapping(run_dir):
    keys = {"total_steps": 2000, "learning_starts": 1960, "learning_rate": 1e-9}
    launch(config(run_dir, "tasks:Echo", {"actions": "offset"}, mode="serial", **keys))
    batch = load_replay(run_dir)
    # The reward is the action that the environment received.
    assert torch.allclose(batch.reward, 6 + 4 * batch.action[:, 0], atol=1e-5)
    assert batch.reward[:1960].mean() == pytest.approx(6, abs=0.2)
    assert batch.reward.min() < 2.1 and batch.reward.max() > 9.9
    policy = load_policy(run_dir)
    for weight in policy._weights.values():
        weight.zero_()
    observations = np.zeros((4000, 1), np.float32)
    assert (policy(observations) == 6).all()
    assert policy(observations, deterministic=False).mean() == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize("name", ["double", "matrix"])
def test_every_action_is_in_its_space(run_dir, name):
    space = SPACES[name]
    # The environment asserts the same of every action that it is given.
    summary = launch(
        config(run_dir, "tasks:Echo", {"observations": name, "actions": name}, mode="serial")
    )
    assert summary["updates"] == 40 and load_replay(run_dir).state.dtype == torch.float32
    actions = load_policy(run_dir)(np.stack([space.sample() * 1e6 for _ in range(50)]))
    extremes = read_actions(space, "env.id").mapping()(
        np.float32([[-1], [1]]).repeat(space.low.size, 1)
    )
    assert all(space.contains(action) for action in (*actions, *extremes))


def test_a_uint8_leaf_takes_one_byte_a_value_and_returns_exactly(run_dir):
    keys = {"actor_obs_groups": ["robot.qvel"], "critic_obs_groups": ["robot", "pixels"]}
    launch(config(run_dir, "tasks:Ramp", mode="serial", num_envs=1, total_steps=300, **keys))
    state = load_replay(run_dir).state
    assert (state["pixels"].dtype, state["pixels"].shape) == (torch.uint8, (300, 5, 3))
    assert torch.equal(
        state["pixels"].flatten(1), (torch.arange(300)[:, None] + torch.arange(15)).byte()
    )
    assert torch.equal(state["robot", "qvel"], torch.arange(300) / 512)
    # Two observations of 15 + 12 bytes, aligned to 4, then action, reward, span and two flags.
    (rows,) = (run_dir / "checkpoints" / "replay").iterdir()
    assert rows.stat().st_size == 300 * (2 * 28 + 16)
    layout = json.loads((run_dir / "run_config.json").read_text())["schema"]["layout"]
    assert (layout["actor"], layout["critic"]) == ([2], [1, 2, 0])

    policy = load_policy(run_dir)
    assert torch.equal(policy(state), policy({"robot": {"qvel": state["robot", "qvel"]}}))
    with pytest.raises(KeyError, match=r"robot\.qvel"):
        policy({"pixels": state["pixels"]})
    with pytest.raises(ValueError, match=r"expected \[batch\]"):
        policy({"robot": {"qvel": np.zeros((3, 1))}})


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"actions": "unbounded"}, "sac needs a bounded Box .* is unbounded; use ppo"),
        ({"actions": "buttons"}, "is made of 3 parts; use ppo"),
        ({"actions": "text"}, r"action space Text\(.* is not supported"),
        ({"observations": "text"}, r"observation space Text\(.* is not supported"),
    ],
)
def test_a_space_that_cannot_be_trained_is_refused_by_name(run_dir, kwargs, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir, "tasks:Echo", kwargs, name="sac"))
    assert not run_dir.exists()


def test_a_missing_group_lists_those_that_exist(run_dir):
    with pytest.raises(ConfigError, match=r"critic_obs_groups: .*pixels, robot.qpos, robot.qvel"):
        launch(config(run_dir, "tasks:Ramp", critic_obs_groups=["robot.torque"]))
