"""One training run of Slipring or a peer, at a Slipring config's settings, in a fresh process."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slipring.configs import resolve_runtime_settings
from slipring.configs.loader import load_config
from slipring.health.files import read_metrics

# Each peer's import name, and the module here that drives it.
PEERS = {
    "sbx": ("sbx", "baselines"),
    "sb3": ("stable_baselines3", "baselines"),
    "sb3-contrib": ("sb3_contrib", "baselines"),
    "rsl_rl": ("rsl_rl", "rsl_rl_ppo"),
    "torchrl": ("torchrl", "torchrl_sac"),
}
COLD = "slipring, cold"
_LAUNCH = "import sys, slipring; slipring.launch(sys.argv[1], sys.argv[2:])"


def installed_peers() -> list[str]:
    return [peer for peer, (module, _) in PEERS.items() if importlib.util.find_spec(module)]


def _settings(preset: str, overrides: list[str]) -> str:
    """The config as JSON, with the defaults that a run would fill in."""
    config = load_config(preset, overrides)
    tree, algo = dataclasses.asdict(config), config.algo
    if algo.name != "ppo":
        filled = resolve_runtime_settings(config, algo_name=algo.name, num_envs=algo.num_envs)
        tree["algo"] |= {key: getattr(filled, key) for key in ("batch_size", "updates_per_step")}
    return json.dumps(tree)


def train(system: str, preset: str, overrides: list[str]) -> dict:
    """The run's summary, with its precision, its curve and the seconds from launch to exit.

    `system` is a peer, "slipring" for the command, "slipring.launch" for the function, or
    `COLD` for the command with empty compile caches.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
        caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        env = os.environ | dict.fromkeys(caches if system == COLD else (), empty)
        summary = Path(folder, "summary.json")
        ours = [*overrides, f"training.run_dir={folder}", "training.device=cpu"]
        if system in PEERS:
            settings = _settings(preset, overrides)
            command = ["-m", f"benchmarks.peers.{PEERS[system][1]}", system, settings, summary]
        elif system == "slipring.launch":
            command = ["-c", _LAUNCH, preset, *ours]
        else:
            command = ["-m", "slipring.cli.launch_runtime", "--config", preset, *ours]
        began = time.monotonic()
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=env)
        seconds = time.monotonic() - began
        if result.returncode:
            raise RuntimeError(f"{system} failed:\n{result.stderr[-3000:]}")
        found = {"precision": "fp32", "seconds": seconds} | json.loads(summary.read_text())
        if system not in PEERS:
            lines = read_metrics(Path(folder))
            described = json.loads(Path(folder, "run_config.json").read_text())
            found["precision"] = described["resolved"]["precision"]
            found["curve"] = [(line["env_steps"], line["mean_return"]) for line in lines]
            found["costs"] = [(m["env_steps"], m["env/cost"]) for m in lines if "env/cost" in m]
        return found
