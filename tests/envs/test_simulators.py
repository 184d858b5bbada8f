"""The adapter, against stand-ins with the conventions of Isaac Lab and mjlab."""

import json
import os
import signal
import subprocess
import sys
import types

import pytest
import torch
from gymnasium.vector import AutoresetMode

from slipring import ConfigError, launch, load_replay
from slipring.envs.simulators import TensorSimulator
from tests.counting import check_rows
from tests.runs import Launcher, config


@pytest.mark.parametrize(
    ("kwargs", "final_obs"),
    [
        ({"final_obs": True}, True),
        ({"final_obs": False}, False),
        ({"auto_reset": False}, True),
        ({"auto_reset": False, "obeys": False}, False),
        ({"auto_reset": False, "obeys": False, "final_obs": True}, True),
    ],
    ids=["compute_final_obs", "no last observation", "auto_reset=False", "ignored", "both set"],
)
def test_each_convention_gives_the_right_rows(run_dir, kwargs, final_obs):
    summary = launch(config(run_dir, "counting:simulator", kwargs, mode="serial", n_step=2))
    assert len(check_rows(load_replay(run_dir), n_step=2, final_obs=final_obs)) == 4
    assert (summary["rows_skipped"] == 0) == final_obs


class Clock:
    """Its config says that it does not reset. `ends` gives the two flags from its steps."""

    num_envs, device, cfg = 2, "cpu", types.SimpleNamespace(auto_reset=False)
    single_action_space = types.SimpleNamespace(shape=(1,))

    def __init__(self, resets, ends, counter):
        self.resets, self.ends, self.taken, self.steps = resets, ends, 0, torch.zeros(2)
        if counter:
            self.episode_length_buf, self.max_episode_length = self.steps, 20

    def reset(self):
        return self.steps.zero_()[:, None], {}

    def step(self, actions):
        self.taken += 1
        terminated, truncated = self.ends(self.steps.add_(1))
        self.steps[(terminated | truncated) & self.resets] = 0
        return self.steps[:, None], torch.zeros(2), terminated, truncated, {}


ENDS = {
    "time-out that stays": lambda steps: (steps < 0, steps >= 20),
    "time-out for one step": lambda steps: (steps < 0, steps == 20),
    "falls and gets up": lambda steps: (steps % 7 == 0, steps >= 20),
    "no time limit": lambda steps: (steps >= 5, steps < 0),
}


@pytest.mark.parametrize("counter", [True, False])
@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize("ends", ENDS)
def test_the_convention_is_what_the_simulator_does(ends, resets, counter):
    env = Clock(resets, ENDS[ends], counter)
    mode = TensorSimulator(env).autoreset_mode
    assert mode is (AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED)
    assert env.taken == 1 or not counter


def isaac(run_dir, tmp_path, **keys):
    return config(run_dir, "counting:isaac", {"builds": str(tmp_path / "builds")}, **keys)


def test_isaac_starts_once_in_a_process_and_never_in_the_launcher(run_dir, tmp_path):
    tree = isaac(run_dir, tmp_path, total_steps=10**9, eval_interval=100, eval_episodes=1)
    with Launcher(tree) as run:
        health = run.health(lambda health: health["eval_return"] is not None)
        # As a scheduler does: to every process of the job.
        for entry in health["processes"]:
            os.kill(entry["pid"], signal.SIGTERM)
        summary = run.finish(128 + signal.SIGTERM)
    probe, *workers = map(int, (tmp_path / "builds").read_text().split())
    assert probe != run.process.pid
    assert set(workers) == {health["by_name"][name]["pid"] for name in ("collector-0", "evaluator")}
    assert (summary["restarts"], summary["rows_lost"]) == (0, 0) and "exited" not in run.console


def test_isaac_runs_serially_and_is_scored_and_filmed(run_dir, tmp_path):
    with Launcher(isaac(run_dir, tmp_path, mode="serial")) as run:
        assert run.finish()["updates"] == 40
    words = ["eval", str(run_dir), "--json", "--video", str(tmp_path / "film.gif")]
    scores = json.loads(
        subprocess.check_output([sys.executable, "-m", "slipring.cli.main", *words])
    )
    assert len(scores["returns"]) == 10 and (tmp_path / "film.gif").stat().st_size


@pytest.mark.parametrize(
    "keys", [{"inference_slot_capacity": 2}, {"mode": "serial", "eval_interval": 100}]
)
def test_a_config_that_would_start_isaac_twice_is_refused(run_dir, tmp_path, keys):
    with pytest.raises(ConfigError, match=rf"training.{next(iter(keys))}: .* only once"):
        launch(isaac(run_dir, tmp_path, **keys))


def test_a_simulator_that_crashes_as_it_starts_is_a_config_error(run_dir):
    with pytest.raises(ConfigError, match=r"(?s)env.factory: .*code -6.*no Vulkan"):
        launch(config(run_dir, "counting:crashing"))
