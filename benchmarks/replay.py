"""What priorities cost an update, and whether a run slows or grows as a large replay fills."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.report import parser, report
from benchmarks.whole_run import WORKLOADS
from slipring.configs.loader import load_config
from slipring.health.files import read_metrics
from slipring.ipc.linux import keep_freed_memory
from slipring.learner.updater import Updater
from slipring.runtime.plan import make_plan


def filled(workload, prioritized):
    plan = make_plan(
        load_config(workload.preset, [*workload.overrides, f"algo.prioritized={prioritized}"])
    )
    torch.set_num_threads(plan.topology.learner_threads)
    updater = Updater(plan.learner.updater)
    block = torch.zeros(10_000, plan.schema.nbytes, dtype=torch.uint8)
    for name, views in plan.schema.unpack(block, list).items():
        if name in ("state", "next_state", "reward"):
            (views[0] if isinstance(views, list) else views).normal_()
    for _ in range(100):
        updater.add(block)
    updater.compile()
    return updater, block[: plan.settings.num_envs], plan.settings.updates_per_step


def priorities(name):
    """A step's rows and its updates, in turns, on a replay of a million rows."""
    sides, rates = [filled(WORKLOADS[name], flag) for flag in (False, True)], ([], [])
    for _ in range(7):
        for (updater, rows, updates), found in zip(sides, rates, strict=True):
            began, done = time.monotonic(), 0
            while time.monotonic() - began < 0.3:
                updater.add(rows)
                done += sum(updater.update(done + k) for k in range(updates))
            found.append(done / (time.monotonic() - began))
    uniform, prioritized = map(statistics.median, rates)
    return {
        "workload": name,
        "uniform, updates/s": uniform,
        "prioritised": prioritized,
        "cost, %": 100 * (uniform / prioritized - 1),
    }


def filling(capacity):
    """The steps a second and the memory over each fifth of the fill."""
    keys = [
        "env.id=null",
        "env.factory=benchmarks.tasks:sliders",
        "algo.num_envs=256",
        "algo.updates_per_step=1",
    ]
    keys += ["algo.hidden_sizes=[64,64]", "algo.batch_size=64", "training.device=cpu"]
    keys += [f"algo.replay_capacity={capacity}", f"training.total_steps={capacity}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "slipring.cli.launch_runtime",
            "--config",
            "halfcheetah",
            f"training.run_dir={folder}",
            "training.compile=true",
        ]
        run, health, seen = (
            subprocess.Popen([sys.executable, *command, *keys]),
            Path(folder, "health.json"),
            [],
        )
        while run.poll() is None:
            time.sleep(0.5)
            seen += [json.loads(health.read_text())] if health.exists() else []
        lines = [
            m for m in read_metrics(Path(folder)) if m["updates"] and m["env_steps"] < capacity
        ][1:]
        width = (
            json.loads(Path(folder, "run_config.json").read_text())["memory_budget"][0]["nbytes"]
            // capacity
        )
    for fifth in range(5):
        span = range(fifth * capacity // 5, (fifth + 1) * capacity // 5)
        last = [h for h in seen if h["env_steps"] in span][-1]
        sizes = {
            p["name"]: p["rss_bytes"] - width * p.get("replay_rows", 0) for p in last["processes"]
        }
        rate = statistics.median(m["steps_per_second"] for m in lines if m["env_steps"] in span)
        yield {
            "rows up to": span.stop,
            "steps/s": rate,
            "learner beyond its rows, MB": sizes["learner"] / 1e6,
            "largest process, MB": max(sizes.values()) / 1e6,
        }


def main():
    options = parser("replay", __doc__)
    options.add_argument("--capacity", type=int, default=10_000_000)
    arguments = options.parse_args()
    keep_freed_memory()
    report(list(filling(arguments.capacity)), arguments.out.with_stem("filling"))
    report([priorities(name) for name in ("update-bound", "dqn")], arguments.out)


if __name__ == "__main__":
    main()
