"""Whole training runs beside Stable-Baselines3 and SBX, at the same settings.

The systems take turns, each run is a fresh process timed from outside, and the table gives
medians. Compile caches start empty and are filled by a short run that is not counted.
"""

import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import parser, report
from slipring.configs.loader import load_config

_UPDATE_BOUND = ["algo.learning_starts=1024", "algo.updates_per_step=16"]
_MIXED = ["algo.learning_starts=1024", "algo.num_envs=64", "algo.updates_per_step=1"]
WORKLOADS = {
    "update-bound": ("halfcheetah", [*_UPDATE_BOUND, "training.total_steps=5024"]),
    "mixed": ("halfcheetah", [*_MIXED, "training.total_steps=97024"]),
    "pendulum": ("pendulum", []),
}
# Slipring with a batched backend, where a workload is timed with one too.
BACKENDS = {"mixed": "mujoco"}
PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}


def run(system: str, preset: str, overrides: list[str], cache: Path) -> dict:
    """Train once. Returns the summary, with the precision and the seconds from launch to exit."""
    with tempfile.TemporaryDirectory() as folder:
        summary = Path(folder, "summary.json")
        ours, backend = system not in PEERS, system.partition(" + ")[2] or "gymnasium"
        if ours:
            command = ["slipring.cli.launch_runtime", "--config", preset, *overrides]
            command += [f"env.backend={backend}"]
            command += [f"training.run_dir={folder}", "training.device=cpu"]
        else:
            settings = json.dumps(dataclasses.asdict(load_config(preset, overrides)))
            command = ["benchmarks.peer", system, settings, str(summary)]
        began = time.monotonic()
        result = subprocess.run(
            [sys.executable, "-m", *command],
            env=os.environ | {"XDG_CACHE_HOME": str(cache)},
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - began
        if result.returncode:
            raise RuntimeError(f"{system} failed:\n{result.stderr}")
        precision = "fp32"
        if ours:
            described = json.loads(Path(folder, "run_config.json").read_text())
            precision = described["resolved"]["precision"]
        return json.loads(summary.read_text()) | {"seconds": seconds, "precision": precision}


def compare(workload: str, systems: list[str], rounds: int, extra: list[str]) -> tuple[list, dict]:
    preset, overrides = WORKLOADS[workload]
    overrides = [*overrides, *extra]
    runs = {system: [] for system in systems}
    with tempfile.TemporaryDirectory() as cache:
        algo = load_config(preset, overrides).algo
        brief = [*overrides, f"training.total_steps={algo.learning_starts + 4 * algo.num_envs}"]
        for system in {"slipring", "sbx"} & set(systems):
            run(system, preset, brief, Path(cache))
        for seed in range(rounds):
            for system in systems:
                seeded = [*overrides, f"training.seed={seed}"]
                runs[system].append(run(system, preset, seeded, Path(cache)))
                print(f"{workload} {system}: {runs[system][-1]['seconds']:.1f} s", file=sys.stderr)

    def median(system, key):
        return statistics.median(summary[key] for summary in runs[system])

    rows = [
        {
            "workload": workload,
            "system": system,
            "precision": runs[system][0]["precision"],
            "steps": int(median(system, "env_steps")),
            "steps/s": median(system, "steps_per_second"),
            "updates/s": median(system, "updates_per_second"),
            "launch to exit, s": median(system, "seconds"),
            "our rate / its": median("slipring", "updates_per_second")
            / median(system, "updates_per_second"),
            "its time / ours": median(system, "seconds") / median("slipring", "seconds"),
        }
        for system in systems
    ]
    return rows, runs


def main():
    installed = [peer for peer, module in PEERS.items() if importlib.util.find_spec(module)]
    options = parser("whole_run", __doc__)
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options.add_argument("--peers", nargs="*", choices=installed, default=installed)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument(
        "--set", nargs="+", default=[], metavar="key=value", help="for all systems"
    )
    arguments, rows, runs = options.parse_args(), [], {}
    if missing := set(PEERS) - set(installed):
        print(f"Not installed: {', '.join(sorted(missing))}; see the bench extra.", file=sys.stderr)
    for workload in arguments.workloads:
        batched = [f"slipring + {BACKENDS[workload]}"] if workload in BACKENDS else []
        systems = ["slipring", *batched, *arguments.peers]
        table, runs[workload] = compare(workload, systems, arguments.rounds, arguments.set)
        rows += table
    report(rows, arguments.out, runs=runs)


if __name__ == "__main__":
    main()
