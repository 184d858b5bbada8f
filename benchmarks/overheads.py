"""What components, reports and start-up cost."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import psutil
import torch

from benchmarks.report import parser, report
from benchmarks.whole_run import WORKLOADS, warm
from slipring.envs import tensor_tasks
from slipring.health.files import read_json

LAUNCH = [sys.executable, "-m", "slipring.cli.launch_runtime", "--config"]


def one_function_pendulum(count):
    """The `tensor` backend's Pendulum with no components, on the same physics."""
    physics = tensor_tasks.pendulum(gymnasium.spec("Pendulum-v1"), count, {}, "cpu").simulator
    steps = torch.zeros(count, dtype=torch.int64)

    def step(actions):
        angle, speed = physics.context.state.unbind(1)
        reward = -(angle.square() + 0.1 * speed.square() + 0.001 * actions[:, 0].square())
        physics.step(actions)
        observation, info = tensor_tasks.on_circle(physics.context.state), {}
        truncated = steps.add_(1) >= 200
        if truncated.any():
            physics.reset(truncated)
            steps.masked_fill_(truncated, 0)
            observation, info = (
                tensor_tasks.on_circle(physics.context.state),
                {"final_obs": observation},
            )
        return observation, reward, torch.zeros_like(truncated), truncated, info

    return step


def components(count):
    torch.set_num_threads(1)
    eager, compiled = (
        tensor_tasks.pendulum(gymnasium.spec("Pendulum-v1"), count, {}, "cpu") for _ in range(2)
    )
    compiled.compile()
    steps = {
        "one function": one_function_pendulum(count),
        "components": compiled.step,
        "components, eager": eager.step,
    }
    times, actions = {name: [] for name in steps}, torch.rand(count, 1)
    for _ in range(7):
        for name, step in steps.items():
            began = time.monotonic()
            for _ in range(400):
                step(actions)
            times[name].append((time.monotonic() - began) / 400 * 1e6)
    return [
        {"what": f"{name}, {count} envs", "value": statistics.median(t), "unit": "us a step"}
        for name, t in times.items()
    ]


def reports():
    """The supervisor's share of all the processor time of a steady run, and the warm start."""
    workload, starts = WORKLOADS["mixed"], []
    warm(type(workload)(workload.preset, workload.overrides, "", ()))
    for steady in (False, False, True):
        with tempfile.TemporaryDirectory() as folder:
            keys = [
                f"training.run_dir={folder}",
                "training.total_steps=1e9",
                f"training.trace={not steady}",
            ]
            began = time.monotonic()
            run = psutil.Popen(
                [*LAUNCH, workload.preset, *workload.overrides, *keys], stderr=subprocess.DEVNULL
            )
            while not (read_json(Path(folder), "health.json") or {}).get("updates"):
                assert run.poll() is None, "the run ended before its first update"
                time.sleep(0.5)
            if steady:
                family = [run, *run.children()]
                before = [sum(p.cpu_times()[:2]) for p in family]
                time.sleep(10)
                spent = [sum(p.cpu_times()[:2]) - b for p, b in zip(family, before, strict=True)]
            run.terminate()
            run.wait()
            if not steady:
                events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
                starts.append(min(e["ts"] for e in events if e["name"] == "update") / 1e6 - began)
    yield {"what": "launch to first update, warm", "value": statistics.median(starts), "unit": "s"}
    yield {
        "what": "supervisor, health and loggers",
        "value": 100 * spent[0] / sum(spent),
        "unit": "% of CPU time",
    }


def help_time(module):
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", f"slipring.cli.{module}", "--help"], check=True, capture_output=True
    )
    return {"what": f"{module} --help", "value": time.monotonic() - began, "unit": "s"}


def main():
    out = parser("overheads", __doc__).parse_args().out
    report(
        [
            *components(8),
            *components(4096),
            *reports(),
            *map(help_time, ("launch_runtime", "main")),
        ],
        out,
    )


if __name__ == "__main__":
    main()
