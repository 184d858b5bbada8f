"""One training run of Slipring or a peer, at a Slipring config's settings, in a fresh process."""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slipring.configs import resolve_runtime_settings
from slipring.configs.loader import load_config
from slipring.health.files import read_metrics

# Each peer's import name, or None if it has its own environment, and the module that drives it.
PEERS = {
    "sbx": ("sbx", "baselines"),
    "sb3": ("stable_baselines3", "baselines"),
    "sb3-contrib": ("sb3_contrib", "baselines"),
    "rsl_rl": ("rsl_rl", "rsl_rl_ppo"),
    "sample-factory": (None, "sample_factory_ppo"),
    "torchrl": ("torchrl", "torchrl_sac"),
}
COLD = "slipring, cold"
_LAUNCH = "import sys, slipring; slipring.launch(sys.argv[1], sys.argv[2:])"


def _python(peer: str) -> Path:
    own = peer in PEERS and PEERS[peer][0] is None
    return (
        Path(__file__).parent.parent / f".venv-{peer}/bin/python" if own else Path(sys.executable)
    )


def installed_peers() -> list[str]:
    return [
        peer
        for peer, (module, _) in PEERS.items()
        if (importlib.util.find_spec(module) if module else _python(peer).exists())
    ]


def _settings(preset: str, overrides: list[str], limit_s: float) -> str:
    """The config as JSON, with the defaults that a run of a named algorithm would fill in."""
    config = load_config(preset, overrides)
    tree, algo = dataclasses.asdict(config), config.algo
    if algo.name not in ("ppo", "auto"):
        filled = resolve_runtime_settings(config, algo_name=algo.name, num_envs=algo.num_envs)
        tree["algo"] |= {key: getattr(filled, key) for key in ("batch_size", "updates_per_step")}
    return json.dumps(tree | {"limit_s": limit_s})


def train(system: str, preset: str, overrides: list[str], limit_s: float = math.inf) -> dict:
    """The run's summary, with its precision, its curve and the seconds from launch to exit.

    `system` is a peer, "slipring" for the command, "slipring.launch" for the function, or
    `COLD` for the command with empty compile caches. A peer followed by an algorithm, as in
    "sbx CrossQ", has its own best settings, and stops after `limit_s`.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
        caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        env = os.environ | dict.fromkeys(caches if system == COLD else (), empty)
        summary = Path(folder, "summary.json")
        # With `true` no update is made eagerly while the compiler works.
        ours = [f"training.compile={'auto' if system == COLD else 'true'}", *overrides]
        ours += [f"training.run_dir={folder}", "training.device=cpu"]
        peer, _, algorithm = system.partition(" ")
        if peer in PEERS:
            module = f"benchmarks.peers.{'tuned' if algorithm else PEERS[peer][1]}"
            command = ["-m", module, system, _settings(preset, overrides, limit_s), summary]
        elif system == "slipring.launch":
            command = ["-c", _LAUNCH, preset, *ours]
        else:
            command = ["-m", "slipring.cli.launch_runtime", "--config", preset, *ours]
        began = time.monotonic()
        result = subprocess.run([_python(peer), *command], capture_output=True, text=True, env=env)
        seconds = time.monotonic() - began
        if result.returncode:
            raise RuntimeError(f"{system} failed:\n{result.stderr[-3000:]}")
        found = {"precision": "fp32", "seconds": seconds} | json.loads(summary.read_text())
        if peer not in PEERS:
            lines = read_metrics(Path(folder))
            described = json.loads(Path(folder, "run_config.json").read_text())
            found["precision"] = described["resolved"]["precision"]
            found["curve"] = [(line["env_steps"], line["mean_return"]) for line in lines]
            ended = lines[-1]["wall_seconds"]
            found["countdown"] = [(ended - m["wall_seconds"], m["mean_return"]) for m in lines]
            found["costs"] = [(m["env_steps"], m["env/cost"]) for m in lines if "env/cost" in m]
        return found
