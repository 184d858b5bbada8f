"""Every way to give an environment yields the same rows."""

import gymnasium
import pytest
import torch

from slipring import ConfigError, RunFailed, launch, load_replay
from tests import counting
from tests.runs import assert_steps_add_up, config

CONVENTIONS = {
    "single": ("counting:Counting", {}),
    "next step": ("counting:vector", {"mode": "NEXT_STEP"}),
    "same step": ("counting:vector", {"mode": "SAME_STEP"}),
    "disabled": ("counting:vector", {"mode": "DISABLED"}),
    "tensors": ("counting:OnTensors", {}),
}


@pytest.mark.parametrize("n_step", [1, 5])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_rows_are_the_same_and_none_crosses_a_reset(run_dir, convention, n_step):
    summary = launch(config(run_dir, *CONVENTIONS[convention], mode="serial", n_step=n_step))
    batch = load_replay(run_dir)
    assert len(counting.check_rows(batch, n_step=n_step)) == 4
    assert 200 <= len(batch) == summary["env_steps"] < 204
    assert batch.done.any() and batch.truncated.any() and not (batch.done & batch.truncated).any()


@pytest.mark.parametrize("n_step", [1, 5])
@pytest.mark.parametrize(
    "missing_final_obs",
    [
        ("counting:OnTensors", {"final_obs": False}),
        ("counting:vector", {"mode": "SAME_STEP", "processes": True}),
    ],
    ids=["no final_obs", "final_obs overwritten in a worker"],
)
def test_no_row_bootstraps_from_a_reset_observation(run_dir, missing_final_obs, n_step):
    summary = launch(config(run_dir, *missing_final_obs, mode="serial", n_step=n_step))
    batch = load_replay(run_dir)
    assert_steps_add_up(summary)
    assert summary["rows_skipped"] > 0 and summary["rows_lost"] == 0
    assert torch.equal(batch.state["id"][:, :2], batch.next_state["id"][:, :2])
    counting.check_rows(batch, n_step=n_step, final_obs=False)


def test_a_small_replay_wrapped_many_times_holds_the_latest_right_rows(run_dir):
    keys = {"n_step": 5, "gamma": 0.9, "replay_capacity": 50, "total_steps": 1000}
    launch(config(run_dir, mode="serial", learning_starts=900, **keys))
    batch = load_replay(run_dir)
    counting.check_rows(batch, n_step=5, gamma=0.9, gaps=True)
    assert len(batch) == 50 and batch.state["id"][:, 1].min() > 50


def test_an_id_registered_in_this_process_alone_runs_in_collectors(run_dir):
    class Local(counting.Counting):
        pass

    gymnasium.register("Local-v0", Local)
    tree = config(run_dir) | {"env": {"id": "Local-v0", "kwargs": {"step_s": 0.0}}}
    launch(tree)
    assert len(counting.check_rows(load_replay(run_dir))) == 4


@pytest.mark.parametrize("name", ["Pendulum-v1", "Pendulum", "gymnasium.envs:Pendulum-v1"])
def test_gymnasium_ids_keep_their_time_limit_and_kwargs(run_dir, name):
    tree = config(run_dir, "tasks:Echo", mode="serial")
    launch(tree | {"env": {"id": name, "kwargs": {"max_episode_steps": 10}}})
    assert load_replay(run_dir).truncated.sum() == 20


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"id": "Pendulm-v1"}, "env.id: .*Did you mean.*Pendulum"),
        ({"id": "Pendulum-v1", "kwargs": {"gravity": 1}}, "env.id: .*gravity"),
        ({"factory": "tests.nowhere:make"}, "env.factory: .*No module named 'tests.nowhere'"),
        ({"factory": "tests.counting:vector", "kwargs": {"mode": "X"}}, r"KeyError.*\.py:\d+"),
        ({"factory": "tests.counting:OnTensors", "kwargs": {"num_envs": 3}}, "num_envs=1.*made 3"),
    ],
)
def test_an_environment_that_cannot_be_built_is_refused_before_launch(run_dir, env, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir) | {"env": env})
    assert not run_dir.exists()


def test_an_observation_that_would_broadcast_is_an_error(run_dir):
    tree = config(run_dir, "tasks:Echo", {"observations": "far", "constant": 1}, mode="serial")
    with pytest.raises(RunFailed, match=r"'obs' has shape \(1,\).*\(3,\)"):
        launch(tree)
