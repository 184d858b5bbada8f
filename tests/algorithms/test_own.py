"""Algorithms, networks and encoders that a config names, and every kind of observation."""

import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space

from slipring import ConfigError, RunFailed, launch, load_policy, load_replay
from slipring.configs import AlgoConfig
from slipring.envs.spaces import observation_layout
from slipring.policies.encoder import Encoder
from slipring.storage import checkpoints
from tests.parts import filled_updater
from tests.runs import config
from tests.tasks import SPACES

OWN = {
    "name": "examples.own_algorithm:Ddpg",
    "network": "examples.own_network:Residual",
    "encoder": "examples.own_network:Fourier",
}


def test_they_learn_resume_and_load(run_dir):
    keys = {"learning_rate": 0.01, "hidden_sizes": [8, 8], "prioritized": True, **OWN}
    launch(config(run_dir, "tasks:Echo", **keys))
    first = next(checkpoints.readable(run_dir)).state()
    summary = launch(
        config(run_dir, "tasks:Echo", mode="serial", total_steps=600, **keys), resume=True
    )
    last = next(checkpoints.readable(run_dir)).state()
    assert summary["updates"] == 140 and (load_policy(run_dir)(np.zeros((1, 1))) > 0.9).all()
    assert torch.equal(first["fixed.actor.encoder.mixtures"], last["fixed.actor.encoder.mixtures"])


@pytest.mark.slow
def test_they_compile_with_images_and_discrete_observations(run_dir):
    keys = OWN | {"encoder": "auto", "hidden_sizes": [8, 8], "normalize_observations": True}
    task = ("tasks:Echo", {"observations": "everything"})
    eager, compiled = (filled_updater(run_dir, *task, **keys) for _ in range(2))
    compiled.compile()
    for updater in (eager, compiled):
        updater.update(0)
        updater.update(1)
    assert compiled.read_metrics()[0] == pytest.approx(eager.read_metrics()[0], rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "os:system"}, "algo.name: os:system is not a subclass of Algorithm"),
        ({"name": "nowhere:Sac"}, "algo.name: cannot import nowhere:Sac"),
        ({"network": "torch.nn:Tanh"}, r"algo.network: torch.nn:Tanh\(1, 2, \(8,\)\) failed"),
        ({"network": "torch.nn:Identity"}, "algo.network: asked for 2 outputs, it gave 1"),
        ({"encoder": "torch.nn:Identity"}, "algo.encoder: .*one tensor of"),
        ({"name": "dqn"}, "dqn needs a Discrete action space"),
        ({"name": "td3", "cost_budget": 1}, "algo.cost_budget: is for sac, and this is td3"),
    ],
)
def test_what_does_not_fit_is_refused_before_launch(run_dir, keys, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir, "tasks:Echo", **keys))


def test_a_budget_with_no_cost_in_info_is_an_error(run_dir):
    with pytest.raises(RunFailed, match=r"info\['cost'\]"):
        launch(config(run_dir, "tasks:Echo", cost_budget=1, mode="serial"))


def test_every_ordinary_space_trains_and_returns_exactly(run_dir):
    launch(config(run_dir, "tasks:Echo", {"observations": "everything"}, mode="serial", num_envs=1))
    space, batch = SPACES["everything"], load_replay(run_dir)
    going = ~batch.truncated[:-1]
    assert (batch.next_state[:-1][going] == batch.state[1:][going]).all()
    assert batch.state["camera"].dtype == torch.uint8 and batch.state["camera"].float().std() > 70
    assert batch.state["dials"][:, 0].unique().tolist() == [5, 6]
    assert batch.state["pair", "0"].unique().tolist() == [1, 2, 3, 4]
    assert "actor.encoder.towers.0.0.weight" in next(checkpoints.readable(run_dir)).state()
    assert load_policy(run_dir)(batch_space(space, 3).sample()).shape == (3, 1)


def test_an_encoder_is_given_one_hot_values_and_images_with_their_channels_first():
    leaves = observation_layout(SPACES["everything"], AlgoConfig(), "env.id").leaves
    image = torch.arange(9 * 12 * 3).view(9, 12, 3) % 256
    x = torch.cat([image.flatten(), torch.tensor([6, -1, 3, 0.5, -0.5, 1, 0])])[None]
    seen = Encoder("actor", leaves, AlgoConfig(encoder="conv"))._prepare({}, x)
    assert torch.equal(seen.pop("camera")[0], image.permute(2, 0, 1) / 255)
    assert {name: part[0].tolist() for name, part in seen.items()} == {
        "dials": [0, 1, 1, 0, 0],
        "pair.0": [0, 0, 1, 0],
        "pair.1": [0.5, -0.5],
        "switches": [1, 0],
    }
