"""Small configs, and launchers as real processes."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
PLAIN = ("n_step", "tau", "normalize_rewards", "batch_norm", "initial_temperature", "epsilon")


def config(run_dir, factory="counting:Counting", kwargs=None, **keys):
    """A tiny eager run. Each of `keys` goes to the section that has it."""
    from slipring.configs.recipes import STANDARD
    from slipring.configs.schema import KEYS

    tree = {
        "env": {"factory": factory if callable(factory) else f"tests.{factory}"},
        "algo": {"num_envs": 4, "batch_size": 8, "updates_per_step": 1, "learning_starts": 40},
        "training": {"run_dir": str(run_dir), "total_steps": 200, "compile": False},
    }
    tree["env"]["kwargs"] = kwargs or {}
    tree["algo"] |= {"hidden_sizes": [8], "replay_capacity": 100_000}
    tree["training"] |= {
        "device": "cpu",
        "num_collectors": 1,
        "tensorboard": False,
        "mode": "async",
    }
    if keys.get("name") in ("ppo", "appo"):
        tree["algo"] = {"num_envs": 4, "hidden_sizes": [8], "rollout_steps": 10}
        tree["algo"] |= {"epochs": 2, "minibatches": 2}
    elif "name" not in keys:
        # Single steps and plain networks, whichever algorithm suits the task.
        tree["algo"] = {key: STANDARD[key] for key in PLAIN} | tree["algo"]
        tree["algo"]["normalize_observations"] = False
        if str(factory).startswith(("counting:", "tasks:Faulty", "tasks:Ramp")):
            tree["algo"]["name"] = "sac"
    # So that an environment's own assertions fail the test.
    tree["training"]["max_bad_share"] = 0
    if str(factory).startswith(("counting:", "tasks:Faulty")):
        tree["algo"]["actor_obs_groups"] = ["x"]
    for name, value in keys.items():
        section = next(key for key in KEYS if key.endswith(f".{name}") and key[:4] != "env.")
        tree.setdefault(section.partition(".")[0], {})[name] = value
    return tree


def wait_for(condition, seconds=90, why=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{why()}"
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_steps_add_up(summary):
    accounted = sum(summary[f"rows_{fate}"] for fate in ("ingested", "skipped", "lost"))
    assert summary["env_steps"] == accounted, summary


class Launcher:
    """`launch-runtime` in a session of its own, as a shell or a scheduler starts it."""

    def __init__(
        self, tree, *arguments, prefix=(), env=None, program="slipring.cli.launch_runtime"
    ):
        self.run_dir = Path(tree["training"]["run_dir"])
        stem = f"{self.run_dir}-{time.monotonic_ns()}"
        Path(f"{stem}.yaml").write_text(json.dumps(tree))
        self._console = Path(f"{stem}.txt")
        command = [sys.executable, "-m", program, "--config", f"{stem}.yaml"]
        with self._console.open("w") as console:
            self.process = subprocess.Popen(
                [*prefix, *command, *arguments],
                cwd=ROOT,
                env=env,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    @property
    def console(self):
        return self._console.read_text()

    def read(self, name):
        return json.loads((self.run_dir / name).read_text())

    def health(self, condition=lambda health: health["updates"] > 0, seconds=90):
        """Wait for a report of this launch that meets `condition`."""

        def report():
            assert self.process.poll() is None, self.console
            if (self.run_dir / "health.json").exists():
                health = self.read("health.json")
                health["by_name"] = {entry["name"]: entry for entry in health["processes"]}
                ours = health["by_name"]["supervisor"]["pid"] == self.process.pid
                return health if ours and condition(health) else None
            return None

        return wait_for(report, seconds, lambda: self.console[-4000:])

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self, code=0, seconds=120):
        assert self.process.wait(seconds) == code, self.console
        summary = self.read("summary.json")
        assert_steps_add_up(summary)
        return summary

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def slow(*values):
    """A case that CI leaves to `make slow-test`, since a like one runs there."""
    return pytest.param(*values, marks=pytest.mark.slow)
