import os
import random
import signal
import time

import pytest
import torch

from slipring import launch
from slipring.storage import checkpoints
from tests import counting
from tests.runs import Launcher, config, slow


def final_state(run_dir):
    return next(checkpoints.readable(run_dir)).state()


@pytest.mark.parametrize(
    "keys",
    [
        {"num_collectors": 3, "num_envs": 8, "n_step": 3, "inference_slot_capacity": 2},
        slow({"num_collectors": 2, "replay_ingress_depth": 1, "inference_host": "thread"}),
        # Enough work for several learner threads.
        slow({"hidden_sizes": [256, 256], "batch_size": 64, "total_steps": 300}),
    ],
)
def test_deterministic_equals_serial_however_it_is_scheduled(tmp_path, keys):
    def tree(name, mode, seed=0):
        task = ("counting:vector", {"mode": "NEXT_STEP"})
        return config(tmp_path / name, *task, mode=mode, seed=seed, **{"total_steps": 1000} | keys)

    launch(tree("serial", "serial"))
    launch(tree("other seed", "serial", seed=1))
    with Launcher(tree("jostled", "deterministic")) as run:
        choices = random.Random(0)
        while run.process.poll() is None:
            for child in choices.sample(children := run.descendants(), min(1, len(children))):
                try:
                    os.kill(child.pid, signal.SIGSTOP)
                    time.sleep(choices.random() * 0.03)
                    os.kill(child.pid, signal.SIGCONT)
                except ProcessLookupError:
                    pass
        assert run.finish()["restarts"] == 0
    serial = final_state(tmp_path / "serial")
    torch.testing.assert_close(final_state(tmp_path / "jostled"), serial, atol=0, rtol=0)
    other = final_state(tmp_path / "other seed")
    assert not torch.equal(other["actor.0.weight"], serial["actor.0.weight"])


def test_serial_steps_environments_in_the_calling_process(run_dir, monkeypatch):
    calls, step = [], counting.Counting.step
    monkeypatch.setattr(counting.Counting, "step", lambda *a: calls.append(1) or step(*a))
    assert (
        launch(config(run_dir, mode="serial", num_collectors=2))["env_steps"] == len(calls) == 200
    )


@pytest.mark.parametrize("mode", [slow("serial"), "async"])
def test_a_run_learns_and_stops_at_its_return(run_dir, mode):
    keys = {"learning_rate": 0.01, "initial_temperature": 0.05, "total_steps": 20_000}
    summary = launch(config(run_dir, "tasks:Echo", mode=mode, stop_at_return=4, **keys))
    assert summary["status"] == "completed" and summary["mean_return"] > 4
    assert summary["updates"] == (summary["env_steps"] - 40) // 4 < 2000
