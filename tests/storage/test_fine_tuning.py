"""Going on from a run's weights: in a new run, and at another pace."""

import pytest
import torch

from slipring import ConfigError, launch, load_policy, load_replay
from slipring.health.files import read_metrics
from slipring.storage import checkpoints
from tests.runs import config


def state_of(run_dir):
    return next(checkpoints.readable(run_dir)).state()


def task(run_dir, name, **keys):
    tree = config(run_dir, name=name, mode="serial", normalize_observations=True, **keys)
    tree["env"] = {"id": "CartPole-v1" if name == "dqn" else "Pendulum-v1"}
    del tree["algo"]["actor_obs_groups"]
    return tree


@pytest.mark.parametrize(
    ("name", "greedy"), [("td3", {"exploration_noise": 0}), ("dqn", {"epsilon": 0})]
)
def test_a_new_run_acts_with_the_others_policy_from_its_first_step(tmp_path, name, greedy):
    first = {"epsilon_steps": 100} if name == "dqn" else {}
    launch(task(tmp_path / "a", name, **greedy, **first))
    keys = {"init_from": tmp_path / "a", "learning_starts": 200, "seed": 1}
    summary = launch(task(tmp_path / "b", name, **greedy, **keys))
    rows, policy = load_replay(tmp_path / "b"), load_policy(tmp_path / "a")
    scaled = rows.action[:, 0] * (1 if name == "dqn" else 2)
    torch.testing.assert_close(scaled, policy(rows.state).flatten().float())
    assert (summary["env_steps"], summary["updates"], len(rows)) == (200, 0, 200)


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_normalisers_go_on_from_the_others_and_are_not_replaced(tmp_path, name):
    launch(task(tmp_path / "a", name, total_steps=800))
    keys = {"init_from": tmp_path / "a", "total_steps": 44 if name == "sac" else 40, "seed": 1}
    launch(task(tmp_path / "b", name, learning_rate=1e-9, **keys))
    old, new = state_of(tmp_path / "a"), state_of(tmp_path / "b")
    for key in ("actor_input.mean", "critic_input.variance"):
        assert 0 < (new[key] - old[key]).norm() < 0.2 * old["actor_input.variance"].norm()
    for key in ("actor.0.weight", "critic.0.weight"):
        torch.testing.assert_close(new[key], old[key], atol=1e-3, rtol=0)


def test_networks_that_do_not_fit_are_named(tmp_path, capfd):
    launch(task(tmp_path / "a", "sac"))
    for keys, cause in [
        ({"hidden_sizes": [9]}, r"the actor network does not fit: actor.0.* is \[1?.*8\] there"),
        ({"activation": "elu"}, "algo.activation is relu there and elu here"),
    ]:
        with pytest.raises(ConfigError, match=f"training.init_from: .*{cause}"):
            launch(task(tmp_path / "b", "sac", init_from=tmp_path / "a", **keys))
    with pytest.raises(ConfigError, match="holds no intact checkpoint"):
        launch(task(tmp_path / "b", "sac", init_from=tmp_path / "none"))
    assert not (tmp_path / "b").exists()

    keys = {"critic_hidden_sizes": [8, 8], "total_steps": 40}
    launch(task(tmp_path / "b", "sac", init_from=tmp_path / "a", **keys))
    assert "the critic network does not fit" in capfd.readouterr().err
    old, new = state_of(tmp_path / "a"), state_of(tmp_path / "b")
    assert new["actor.0.weight"].equal(old["actor.0.weight"])
    assert not new["target.critic.0.weight"].equal(old["target.critic.0.weight"])


def test_a_resume_at_another_pace_keeps_it_for_the_new_steps(run_dir):
    launch(task(run_dir, "dqn", epsilon=0, epsilon_steps=1000))
    faster = ["algo.num_envs=2", "algo.updates_per_step=3", "training.total_steps=240"]
    assert launch(run_dir, faster, resume=True)["updates"] == 40 + 60
    summary = launch(
        run_dir, ["training.total_steps=260", "training.eval_interval=999"], resume=True
    )
    assert summary["updates"] == 100 + 30 and read_metrics(run_dir)[-1]["eval_env_steps"] == 260
    assert state_of(run_dir)["epsilon"].item() == pytest.approx(1 - 220 / 1000)


def test_an_on_policy_resume_with_other_environments_trains_on_whole_rollouts(run_dir):
    launch(task(run_dir, "ppo", lr_schedule="linear"))
    summary = launch(run_dir, ["algo.num_envs=6", "training.total_steps=300"], resume=True)
    assert (summary["env_steps"], summary["updates"], summary["updates_skipped"]) == (320, 28, 0)
