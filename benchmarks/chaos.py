"""Random SIGKILLs and SIGSTOPs across collectors, the server and the learner, and then an audit.

A counting environment shows that no row is torn or repeated; Pendulum shows that a run still
learns. Some strikes at the learner also damage a checkpoint's file or the compile cache.
Exits with 1 if anything hangs, leaks or fails to add up.
"""

import contextlib
import dataclasses
import itertools
import os
import random
import re
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.report import parser, report
from slipring import load_replay
from slipring.configs.loader import load_config
from slipring.storage import checkpoints
from tests.counting import check_rows
from tests.runs import Launcher, config, is_alive, wait_for

SURVIVE = {"checkpoint_interval_s": 1, "max_restarts": 10_000, "num_collectors": 3}
RECOVERY_LIMIT_S = 180


class Vandal:
    """Flips a byte of a run's file, cuts it short or deletes it."""

    def __init__(self, run_dir: Path, choices: random.Random) -> None:
        self.cache, self._run_dir, self._choices = run_dir.parent / "cache", run_dir, choices
        self._last_harmed = 0

    def damage(self) -> str:
        """Returns the kind of file."""
        choices, saved = self._choices, checkpoints.folders(self._run_dir)
        kinds = {
            "compile cache": sorted(self.cache.glob("slipring/*.so")),
            "rows": sorted(self._run_dir.glob("checkpoints/replay/*.rows")),
        }
        # The checkpoint before the newest is left whole, since nothing survives the loss of all.
        if len(saved) > 1 and int(saved[1].name) > self._last_harmed:
            kinds["weights"] = [saved[0] / "state.safetensors"]
            kinds["manifest"] = sorted(saved[0].glob("manifest.*"))
        # A build takes far longer than any other recovery.
        chances = [bool(paths) * (0.1 if "cache" in kind else 1) for kind, paths in kinds.items()]
        (kind,) = choices.choices([*kinds], chances)
        path, how = choices.choice(kinds[kind]), choices.choice(["flip", "cut", "delete"])
        content = bytearray(path.read_bytes() or b"0")
        path.unlink()
        if how != "delete":
            content[place := choices.randrange(len(content))] ^= 1
            path.write_bytes(content if how == "flip" else content[:place])
        if kind in ("weights", "manifest"):
            self._last_harmed = int(saved[0].name)
        return kind


def strike(run: Launcher, choices: random.Random, family: set, vandal: Vandal) -> tuple:
    """Signal one process. Returns its role, the signal, any damage, and the seconds to recover."""
    health = run.health(lambda health: health["updates"] > 0)
    family.update(run.descendants())
    role = choices.choice(["collector", "inference", "learner"])
    victim = choices.choice([entry for entry in health["processes"] if entry["role"] == role])
    number = choices.choice([signal.SIGKILL, signal.SIGSTOP])
    time.sleep(choices.random() * 0.5)
    struck = time.time()
    # It may have been replaced since the report, or have ended with the run.
    with contextlib.suppress(ProcessLookupError):
        if psutil.pid_exists(victim["pid"]) and psutil.Process(victim["pid"]) in family:
            os.kill(victim["pid"], number)
    harmed = role == "learner" and choices.random() < 0.5
    damaged = vandal.damage() if harmed else "nothing"

    def recovered(health):
        entry = health["by_name"][victim["name"]]
        return entry["pid"] != victim["pid"] and entry["running_since"] is not None

    since = run.health(recovered, RECOVERY_LIMIT_S)["by_name"][victim["name"]]["running_since"]
    return role, number.name, damaged, since - struck


def survive(tree: dict, strikes: int, seed: int, *, interrupt: bool) -> tuple[dict, dict]:
    """Strike the run, let it end, and check what any run must keep. Returns summary and times."""
    choices, family, times = random.Random(seed), set(), defaultdict(list)
    vandal = Vandal(Path(tree["training"]["run_dir"]), choices)
    with Launcher(tree, env=os.environ | {"XDG_CACHE_HOME": str(vandal.cache)}) as run:
        run.health(seconds=600)
        for _ in range(strikes):
            *kind, seconds = strike(run, choices, family, vandal)
            times[*kind].append(seconds)
        family.update(run.descendants())
        # The shared memory's device, inode and name, as any process that maps it shows them.
        maps = Path(f"/proc/{run.process.pid}/maps").read_text().splitlines()
        arena = next(line.split(maxsplit=3)[3] for line in maps if "memfd:slipring" in line)
        if interrupt:
            run.process.terminate()
        summary = run.finish(128 + signal.SIGTERM if interrupt else 0, seconds=600)
    wait_for(lambda: not any(map(is_alive, family)), 10)
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            assert arena not in Path(f"/proc/{process.pid}/maps").read_text(), "memory leaked"
    assert summary["restarts"] == strikes, "a process was restarted without cause"
    assert "eagerly" not in run.console, "a damaged library was not built again"
    # Each loss of weights costs the updates since the checkpoint before, and no more.
    resumed = [int(n) for n in re.findall(r"Resuming from checkpoint (\d+)", run.console)]
    assert all(later >= earlier - 1 for earlier, later in itertools.pairwise(resumed))
    return summary, times


def main():
    options = parser("chaos", __doc__)
    options.add_argument("--strikes", type=int, default=1000, help="on the counting environment")
    options.add_argument("--pendulum-strikes", type=int, default=20)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        keys = {"n_step": 3, "num_envs": 6, "inference_slot_capacity": 2, "total_steps": 10**9}
        keys |= {"replay_capacity": 10**7, "replay_ingress_slot_rows": 5, **SURVIVE}
        tree = config(Path(folder, "counting"), kwargs={"step_s": 0.01}, compile="auto", **keys)
        counting, times = survive(tree, arguments.strikes, arguments.seed, interrupt=True)
        batch = load_replay(counting["run_dir"])
        check_rows(batch, n_step=3, gaps=True)
        assert len(batch) == counting["rows_ingested"]
        print(f"{len(batch):,} rows are whole, and there once", flush=True)

        tree = dataclasses.asdict(load_config("pendulum"))
        tree["training"] |= {"run_dir": f"{folder}/pendulum", "stop_at_return": None, **SURVIVE}
        tree["training"]["total_steps"] = 1000 * (10 + arguments.pendulum_strikes)
        pendulum, _ = survive(tree, arguments.pendulum_strikes, arguments.seed, interrupt=False)

    rows = [
        {
            "process": role,
            "signal": name,
            "damaged": damaged,
            "strikes": len(seconds),
            "median s to recover": statistics.median(seconds),
            "worst s": max(seconds),
        }
        for (role, name, damaged), seconds in sorted(times.items())
    ]
    report(rows, arguments.out, counting=counting, pendulum=pendulum)
    for name, summary in {"counting": counting, "pendulum": pendulum}.items():
        shown = ("restarts", "env_steps", "rows_ingested", "rows_lost", "mean_return")
        print(name, {key: summary[key] for key in shown})
    assert pendulum["mean_return"] > -250, "Pendulum did not learn"


if __name__ == "__main__":
    main()
