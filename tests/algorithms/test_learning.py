"""Each algorithm learns a real task. The runs are seeded and serial, so they repeat."""

import pytest

from slipring import launch
from slipring.tools.evaluate_run import evaluate

REPLAY = {"batch_size": 128, "learning_starts": 800}
ROLLOUTS = {"rollout_steps": 32}
PENDULUM = REPLAY | {"learning_rate": 4e-3, "gamma": 0.97, "tau": 0.05, "updates_per_step": 3}
CARTPOLE = REPLAY | {"learning_rate": 2e-3, "tau": 0.05, "n_step": 3, "epsilon_steps": 3000}


@pytest.mark.parametrize(
    ("name", "task", "keys", "target"),
    [
        # Random actions get about -1,200 on Pendulum, and 22 on CartPole.
        ("sac", "Pendulum-v1", PENDULUM, -300),
        ("td3", "Pendulum-v1", PENDULUM, -300),
        ("dqn", "CartPole-v1", CARTPOLE | {"updates_per_step": 2}, 150),
        ("ppo", "CartPole-v1", ROLLOUTS, 150),
        ("appo", "CartPole-v1", ROLLOUTS, 150),
    ],
)
def test_it_reaches_a_good_return(run_dir, name, task, keys, target):
    training = {"run_dir": run_dir, "total_steps": 26_000, "stop_at_return": target}
    training |= {"mode": "serial", "compile": False, "device": "cpu", "num_collectors": 1}
    algo = keys | {"name": name, "hidden_sizes": [64, 64], "num_envs": 16}
    summary = launch({"env": {"id": task}, "algo": algo, "training": training})
    assert summary["mean_return"] > target
    assert evaluate(run_dir)["mean_return"] > target - abs(target) / 3
