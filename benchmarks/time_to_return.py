"""Seconds to a good return: Slipring with only the task set, beside each peer at its best.

Each run is a fresh process, timed from launch to exit, and the systems take turns. Compile caches
are filled first. Runs are kept in benchmarks/results/races/ and not made again, so the work can be
split up. All of it takes many hours on two cores.
"""

import json
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.tuned import CONTINUOUS, DISCRETE
from benchmarks.report import RESULTS, parser, report
from benchmarks.systems import installed_peers, train
from slipring.tools.plots import Curve, draw_panels

OURS = "slipring"
# A config that sets nothing.
EMPTY = str(Path(__file__).with_name("empty.yaml"))


@dataclass(frozen=True)
class Task:
    id: str
    target: float
    backend: str = "gymnasium"
    # Where a run that has not passed the target ends.
    steps: int = 1_000_000

    @property
    def peers(self) -> list[str]:
        if self.id in DISCRETE:
            return [f"{peer} {name}" for name in DISCRETE[self.id] for peer in ("sbx", "sb3")]
        return [f"sbx {name}" for name in CONTINUOUS]

    def overrides(self, seed: int) -> list[str]:
        # The peers seed environment i with seed + i, so near seeds share their episodes.
        training = {"stop_at_return": self.target, "total_steps": self.steps, "seed": 1000 * seed}
        keys = [f"training.{key}={value}" for key, value in training.items()]
        return [f"env.id={self.id}", f"env.backend={self.backend}", *keys]


TASKS = {
    "Walker2d": Task("Walker2d-v5", 4000),
    "Humanoid": Task("Humanoid-v5", 5000),
    "HalfCheetah": Task("HalfCheetah-v5", 5000),
    "Hopper": Task("Hopper-v5", 2500),
    "Ant": Task("Ant-v5", 4000),
    "CheetahRun": Task("CheetahRun-v1", 700, "envpool"),
    "WalkerWalk": Task("WalkerWalk-v1", 900, "envpool"),
    "CartPole": Task("CartPole-v1", 475, steps=300_000),
    "Acrobot": Task("Acrobot-v1", -100, steps=300_000),
    "LunarLander": Task("LunarLander-v3", 200),
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 0.9, steps=300_000),
}


def outcome(name: str, system: str, seed: int, limit_s: float, *, run: bool) -> dict | None:
    path, task = RESULTS / "races" / f"{name}-{system}-{seed}.json", TASKS[name]
    if run and not path.exists():
        result = train(system, EMPTY, task.overrides(seed), limit_s)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
        print(
            f"{name}, {system}: {result['seconds']:.0f} s, {result['mean_return']}", file=sys.stderr
        )
    return json.loads(path.read_text()) if path.exists() else None


def warm(name: str, system: str) -> None:
    if not system.startswith("sb3"):
        train(system, EMPTY, [*TASKS[name].overrides(0), "training.total_steps=10200"])


def passed(task: Task, run: dict) -> bool:
    if "status" in run:
        # Episodes that end while Slipring drains may move its last mean.
        return run["env_steps"] < task.steps
    return run["mean_return"] is not None and run["mean_return"] > task.target


def row(name: str, system: str, runs: dict[str, list[dict]]) -> dict:
    task = TASKS[name]

    def median(system: str) -> tuple[float, bool]:
        """The median seconds, and whether that is only a lower bound."""
        low = statistics.median(run["seconds"] for run in runs[system])
        high = (run["seconds"] if passed(task, run) else math.inf for run in runs[system])
        return low, statistics.median(high) > low

    (ours, ours_open), (its, its_open) = median(OURS), median(system)
    share = "" if ours_open else f"{'under ' * its_open}{ours / its:.2f}"
    return {
        "task": f"{name} to {task.target:,}",
        "system": system,
        "precision": runs[system][0]["precision"],
        "seconds": "; ".join(
            f"{run['seconds']:.0f}" if passed(task, run) else f"over {run['seconds']:.0f}"
            for run in runs[system]
        ),
        "steps": int(statistics.median(run["env_steps"] for run in runs[system])),
        "our time / its": None if system == OURS else share or None,
    }


def main():
    options = parser("time_to_return", __doc__)
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="those to run")
    options.add_argument("--peers", nargs="*", help='such as "sbx CrossQ"; by default all')
    options.add_argument("--patience", type=float, default=4, help="a peer's limit, in our times")
    options.add_argument("--warm", action="store_true", help="the caches are filled already")
    options.add_argument("--plot", default=RESULTS / "time_to_return.png")
    arguments, rows, panels = options.parse_args(), [], {}
    for name in arguments.tasks:
        systems = [OURS, *TASKS[name].peers]
        chosen = [OURS] + [
            peer
            for peer in TASKS[name].peers
            if peer.split()[0] in installed_peers()
            and (arguments.peers is None or peer in arguments.peers)
        ]
        for system in chosen if arguments.seeds and not arguments.warm else ():
            warm(name, system)
        runs = {system: [] for system in systems}
        for seed in sorted({0, 1, 2, *arguments.seeds}):
            for system in systems:
                limit = arguments.patience * max((r["seconds"] for r in runs[OURS]), default=0)
                wanted = system in chosen and seed in arguments.seeds
                runs[system] += filter(None, [outcome(name, system, seed, limit, run=wanted)])
        for system, own in runs.items():
            if own:
                rows.append(row(name, system, runs))
                curves = [Curve.of((r["seconds"] - t, v) for t, v in r["countdown"]) for r in own]
                panels.setdefault((name, "seconds"), {})[system] = curves
    report(rows, arguments.out)
    draw_panels(panels, arguments.plot)


if __name__ == "__main__":
    main()
