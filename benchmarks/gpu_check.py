"""Everything that needs a GPU, in under eight minutes, from a checkout that is not installed.

It goes on past a failure and ends with a table; each check's output is in the logs folder.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
LIMIT_S = 460
PYTHON = [sys.executable, "-m"]


class Check:
    def __init__(self, logs: Path, device: str):
        self._logs, self._device, self._deadline = logs, device, time.monotonic() + LIMIT_S
        site = logs / "site"
        if wheels := sorted(ROOT.glob("wheels/*.whl")):
            subprocess.run(
                [
                    *PYTHON,
                    "pip",
                    "install",
                    "-q",
                    "--no-index",
                    "--no-deps",
                    "--target",
                    site,
                    *wheels,
                ]
            )
        # After the machine's own packages, so that only what is missing comes from the wheels.
        sys.path.append(str(site))
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
        self.rows = []

    def run(self, name, command, seconds, read=lambda output: output.strip().splitlines()[-1]):
        began, log = time.monotonic(), self._logs / f"{name.replace(' ', '-').replace(',', '')}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._env, stdout=file, stderr=file, start_new_session=True
            )
            try:
                process.wait(max(0, min(seconds, self._deadline - began)))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                file.write("\nout of time\n")
        try:
            if process.wait():
                raise ValueError(log.read_text().strip().rpartition("\n")[2])
            result = "pass", read(log.read_text())
        except (ValueError, OSError) as error:
            result = "FAIL", str(error)
        self.rows.append((name, *result, time.monotonic() - began))

    def train(self, name, preset, keys, seconds, figure):
        folder = self._logs / "runs" / uuid.uuid4().hex[:8]
        keys = [
            f"training.device={self._device}",
            *keys,
            f"training.run_dir={folder}",
            "training.compile=true",
        ]
        keys += ["training.max_restarts=0", "training.tensorboard=false"]

        def read(_):
            value = json.loads((folder / "summary.json").read_text())[figure]
            if figure == "mean_return" and value <= -200:
                raise ValueError(f"it did not learn: {value:.0f}")
            return f"{figure} {value:,.0f}"

        self.run(
            name, [*PYTHON, "slipring.cli.launch_runtime", "--config", preset, *keys], seconds, read
        )


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--logs", type=Path, default=ROOT / "benchmarks/results/gpu-check")
    options.add_argument("--device", default="cuda", help="cpu tries this program itself")
    arguments = options.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    check, device = Check(arguments.logs.absolute(), arguments.device), arguments.device
    probe = "import torch, slipring.runtime.launch; "
    probe += f"print(torch.__version__, torch.ones(1, device={device!r}).device)"
    check.run("torch and the GPU", [sys.executable, "-c", probe], 60)

    pendulum = ["env.backend=tensor", "training.total_steps=40000", "training.num_collectors=1"]
    carried = ["training.collector_tensor_device=cpu", "training.allow_cpu_carrier=true"]
    placements = {
        "host env, pinned rings": [],
        "host env, CUDA rings": [f"training.collector_tensor_device={device}"],
        "CUDA env, CUDA rings": [f"env.device={device}"],
        "CUDA env, pinned rings": [f"env.device={device}", *carried],
        "CUDA env, CPU learner": [f"env.device={device}", "training.device=cpu"],
    }
    # These are not timed, so they run side by side.
    with ThreadPoolExecutor(8) as pool:
        pool.submit(
            check.run,
            "tests",
            [*PYTHON, "pytest", "-q", "-m", "cuda", "tests/runtime/test_devices.py"],
            200,
        )
        for name, keys in placements.items():
            pool.submit(check.train, name, "pendulum", [*pendulum, *keys], 200, "mean_return")

    small, task = ["algo.updates_per_step=16", "training.total_steps=35000"], "HalfCheetah"
    if not importlib.util.find_spec("mujoco"):
        small, task = (
            [*small, "env.id=null", "env.factory=benchmarks.tasks:Drift"],
            "a stand-in, with no MuJoCo",
        )
    check.train(f"small batch on {task}", "halfcheetah", small, 80, "updates_per_second")
    large = [
        "env.id=null",
        "env.backend=tensor",
        "env.factory=benchmarks.tasks:sliders",
        f"env.device={device}",
    ]
    check.train(
        "large batch on a tensor task",
        "large-batch",
        [*large, "training.total_steps=4e6"],
        130,
        "steps_per_second",
    )
    if importlib.util.find_spec("unilab"):
        check.run("UniLab, steps a second", [*PYTHON, "benchmarks.peers.unilab_sac", "600"], 150)

    for name, verdict, detail, seconds in check.rows:
        print(f"{verdict}  {name:<42}{seconds:4.0f} s  {detail[:100]}")
    print(f"Logs: {arguments.logs}")
    sys.exit(any(verdict == "FAIL" for _, verdict, *_ in check.rows))


if __name__ == "__main__":
    main()
