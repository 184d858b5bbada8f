"""Everything that needs a GPU, from a checkout that need not be installed.

The default placement reports first, then the tests marked `cuda`, then the timings. Each verdict is
printed as it comes, and the output behind it is in the logs folder. No check has a time limit of
its own, since a first compile can take minutes; a run's supervisor notices a hang.
"""

import argparse
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent
PYTHON = [sys.executable, "-m"]
STAGES = ("default", "tests", "timings")


class Check:
    def __init__(self, logs: Path, scratch: Path, seconds: float):
        self._logs, self._scratch, self._deadline = logs, scratch, time.monotonic() + seconds
        for wheel in ROOT.glob("wheels/*.whl"):
            zipfile.ZipFile(wheel).extractall(scratch / "site")
        # After the machine's own packages, so that only what is missing comes from the wheels.
        sys.path.append(str(scratch / "site"))
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
        self.verdicts = set()

    def say(self, verdict, name, detail=""):
        self.verdicts.add(verdict)
        print(f"{verdict:<6}{name:<44}{detail}"[:200], flush=True)

    def run(self, name, command, read=lambda output: output.splitlines()[-1]):
        began, log = time.monotonic(), self._logs / f"{name.replace(' ', '-')}.log"
        if began > self._deadline:
            return self.say("LATE", name, "not begun")
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, env=self._env, stdout=file, stderr=file)
        try:
            process.wait(None if math.isinf(self._deadline) else self._deadline - began)
        except subprocess.TimeoutExpired:
            # Both pytest and a run then end their processes, and write what they have.
            process.send_signal(signal.SIGINT)
            process.wait()
            return self.say("LATE", name, "not finished")
        output, seconds = log.read_text().strip(), f"{time.monotonic() - began:4.0f} s  "
        try:
            if process.returncode:
                raise ValueError(output.rpartition("\n")[2])
            return self.say("pass", name, seconds + read(output))
        except ValueError as error:
            return self.say("FAIL", name, f"{seconds}{error}")

    def train(self, name, preset, keys, figure):
        folder = self._scratch / name.replace(" ", "-")

        def read(console):
            if failures := [line for line in console.splitlines() if " failed (" in line]:
                raise ValueError(failures[0])
            value = json.loads((folder / "summary.json").read_text())[figure]
            if figure == "mean_return" and value <= -200:
                raise ValueError(f"it did not learn: {value:.0f}")
            return f"{figure} {value:,.0f}"

        keys = [*keys, "training.device=cuda", f"training.run_dir={folder}"]
        keys += ["training.max_restarts=0", "training.tensorboard=false"]
        self.run(name, [*PYTHON, "slipring.cli.launch_runtime", "--config", preset, *keys], read)
        for log in folder.glob("logs/*.log"):
            (self._logs / f"{folder.name}.{log.name}").write_bytes(log.read_bytes())

    def test(self):
        report, workers = self._logs / "tests.xml", max(1, len(os.sched_getaffinity(0)) // 2)
        report.unlink(missing_ok=True)
        options = ["-q", "-m", "cuda", f"-n{min(workers, 8)}", "--dist=worksteal", "--tb=short"]
        self.run("tests", [*PYTHON, "pytest", *options, f"--junitxml={report}", "tests/gpu"])
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            for end in case:
                verdict = "skip" if end.tag == "skipped" else "FAIL"
                self.say(verdict, f"{case.get('name')}: ", end.get("message", "").split("\n")[0])

    def time(self):
        small, task = ["algo.updates_per_step=16", "training.total_steps=35000"], "HalfCheetah"
        if not importlib.util.find_spec("mujoco"):
            small, task = [*small, "env.id=null", "env.factory=benchmarks.tasks:Drift"], "Drift"
        self.train(f"small batch on {task}", "halfcheetah", small, "updates_per_second")
        large = ["env.id=null", "env.backend=tensor", "env.factory=benchmarks.tasks:sliders"]
        large += ["env.device=cuda", "training.total_steps=4e6"]
        self.train("large batch on a tensor task", "large-batch", large, "steps_per_second")
        self.train("FlashSAC on a tensor task", "flashsac", large, "steps_per_second")
        on_policy = [*large, "algo.actor_obs_groups=null", "algo.critic_obs_groups=null"]
        self.train("PPO on a tensor task", "legged-ppo", on_policy, "steps_per_second")
        if importlib.util.find_spec("unilab"):
            self.run("UniLab on the same task", [*PYTHON, "benchmarks.peers.unilab_sac", "600"])


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--logs", type=Path, default=ROOT / "benchmarks/results/gpu-check")
    options.add_argument("--minutes", type=float, default=math.inf, help="then mark the rest LATE")
    options.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    arguments = options.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(arguments.logs.absolute(), Path(scratch), 60 * arguments.minutes)
        probe = "import torch; print(torch.cuda.get_device_name(), 'torch', torch.__version__)"
        check.run("the GPU", [sys.executable, "-c", probe])
        stages = arguments.only if check.verdicts == {"pass"} else ()
        if "default" in stages:
            keys = ["env.id=Pendulum-v1", "training.total_steps=40000"]
            check.train("Pendulum with nothing set", "benchmarks/empty.yaml", keys, "mean_return")
        if "tests" in stages:
            check.test()
        if "timings" in stages:
            check.time()
    print(f"Logs: {arguments.logs}")
    sys.exit(1 if "FAIL" in check.verdicts else 2 if "LATE" in check.verdicts else 0)


if __name__ == "__main__":
    main()
