"""Whole runs, as `launch-runtime` starts them, in each placement."""

import os
import signal

import pytest
import torch

from slipring import load_replay
from tests.runs import Launcher, slow

ENVS = 16
ON_GPU = ["env.backend=tensor", "env.device=cuda"]
PLACEMENTS = {
    "host env, pinned rings": [],
    "host env, CUDA rings": [
        "training.collector_tensor_device=cuda",
        "training.inference_host=process",
    ],
    "CUDA env, CUDA rings": ON_GPU,
    "CUDA env, pinned rings": [
        *ON_GPU,
        "training.collector_tensor_device=cpu",
        "training.allow_cpu_carrier=true",
    ],
    "CUDA env, CPU learner": [*ON_GPU, "training.device=cpu", "training.compile=false"],
}
IN_CI = ("host env, pinned rings", "CUDA env, CUDA rings")


def check_physics(batch):
    """Assert that each row is one step of Pendulum, and that the rows join up into episodes."""
    cos, sin, speed = batch.state.double().T
    angle, torque = torch.atan2(sin, cos), 2 * batch.action[:, 0].double()
    reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = (speed + 0.05 * (15 * sin + 3 * torque)).clamp(-8, 8)
    angle = angle + 0.05 * speed
    following = torch.stack([angle.cos(), angle.sin(), speed], 1)
    torch.testing.assert_close(batch.next_state.double(), following, atol=1e-4, rtol=0)
    torch.testing.assert_close(batch.reward.double(), reward, atol=1e-4, rtol=1e-5)
    assert not batch.done.any()
    assert len(torch.cat([batch.state, batch.action], 1).unique(dim=0)) == len(batch)
    states = set(map(tuple, batch.state.tolist()))
    ends = [s for s in batch.next_state[~batch.truncated].tolist() if tuple(s) not in states]
    # Only the kill and the end of the run leave an episode unfinished.
    assert 0 < len(ends) <= 2 * ENVS


@pytest.mark.parametrize(
    "placement", [name if name in IN_CI else slow(name) for name in PLACEMENTS]
)
def test_sac_learns_pendulum_from_exact_rows_through_a_killed_collector(run_dir, kind, placement):
    algo = {"num_envs": ENVS, "batch_size": 128, "updates_per_step": 4, "hidden_sizes": [64, 64]}
    algo |= {"name": "sac", "learning_rate": 4e-3, "gamma": 0.97, "tau": 0.05}
    training = {"run_dir": str(run_dir), "total_steps": 60_000, "stop_at_return": -300}
    training |= {"num_collectors": 1, "tensorboard": False}
    tree = {"env": {"id": "Pendulum-v1"}, "algo": algo, "training": training}
    program = "tests.simulated_cuda" if kind == "simulated" else "slipring.cli.launch_runtime"
    with Launcher(tree, *PLACEMENTS[placement], program=program) as run:
        health = run.health(lambda health: health["env_steps"] > 0, seconds=3600)
        os.kill(health["by_name"]["collector-0"]["pid"], signal.SIGKILL)
        summary = run.finish(seconds=3600)
    assert summary["mean_return"] > -300 and summary["env_steps"] > 5000
    assert (summary["restarts"], summary["updates_skipped"]) == (1, 0)
    assert summary["rows_lost"] <= 5 * ENVS and "failed" not in run.console
    learner = next(p for p in run.read("health.json")["processes"] if p["name"] == "learner")
    assert learner["update"] == ("eager" if "CPU" in placement else "compiled and captured")
    batch = load_replay(run_dir)
    assert len(batch) == summary["rows_ingested"]
    check_physics(batch)


def test_noise_is_held_and_returns_are_summed_on_the_device(run_dir, kind):
    algo = {"n_step": 1, "noise_hold": 4, "hidden_sizes": [8], "learning_starts": 80}
    training = {"run_dir": str(run_dir), "total_steps": 240, "compile": False}
    tree = {"env": {"id": "Pendulum-v1"}, "algo": algo | {"updates_per_step": 1}}
    program = "tests.simulated_cuda" if kind == "simulated" else "slipring.cli.launch_runtime"
    with Launcher(tree | {"training": training}, *ON_GPU, program=program) as run:
        summary = run.finish(seconds=600)
    assert (summary["updates"], summary["updates_skipped"], summary["restarts"]) == (20, 0, 0)
    batch = load_replay(run_dir)
    running, rewards = batch.extras["running_return"].view(-1, 8), batch.reward.view(-1, 8)
    torch.testing.assert_close(running[1:], 0.99 * running[:-1] + rewards[1:])
