"""Whole training runs beside SBX, Stable-Baselines3 and TorchRL, at the same settings.

The systems take turns, each run is a fresh process timed from outside, and the table gives
medians. Compile caches are filled first, by a short run that is not counted. Every workload names
its algorithm, and so has the standard settings and not those of `algo.name: auto`.
"""

import json
import statistics
import sys
from dataclasses import dataclass, replace

from benchmarks.report import parser, report
from benchmarks.systems import COLD, installed_peers, train
from slipring.configs.loader import load_config


@dataclass(frozen=True)
class Workload:
    preset: str
    overrides: list[str]
    # What is compared: a rate from the first update to the last, or seconds from launch to exit.
    figure: str
    systems: tuple[str, ...] = ("sbx", "sb3")


def settings(envs, updates, steps, *more):
    """`steps` follow 1,024 random ones."""
    keys = f"num_envs={envs}", f"updates_per_step={updates}", "learning_starts=1024"
    return [
        *(f"algo.{key}" for key in keys),
        f"training.total_steps={1024 + steps}",
        "training.stop_at_return=null",
        *more,
    ]


def env_of(preset):
    """The overrides that give another preset this one's environment."""
    env = load_config(preset).env
    return [f"env.{key}={json.dumps(getattr(env, key))}" for key in ("id", "kwargs", "wrappers")]


# The peers' DQN is neither double nor dueling.
_PLAIN_DQN = [
    "algo.double=false",
    "algo.dueling=false",
    "algo.n_step=1",
]
_WIDE = ["algo.batch_size=256", "algo.hidden_sizes=[256,256]"]
WORKLOADS = {
    "update-bound": Workload(
        "halfcheetah", settings(16, 16, 2400), "updates_per_second", ("sbx", "sb3", "torchrl")
    ),
    "mixed": Workload(
        "halfcheetah",
        settings(64, 1, 96_000),
        "steps_per_second",
        ("slipring + mujoco", "sbx", "sb3"),
    ),
    "td3": Workload("halfcheetah", settings(16, 16, 3200, "algo.name=td3"), "updates_per_second"),
    "dqn": Workload("cartpole", settings(8, 2, 24_000, *_PLAIN_DQN, *_WIDE), "updates_per_second"),
    "pong": Workload(
        "pong-ale",
        settings(16, 4, 3200, *_PLAIN_DQN, "algo.replay_capacity=10000"),
        "updates_per_second",
        ("sb3",),
    ),
    "pendulum": Workload("pendulum", [], "seconds", (COLD, "sbx", "sb3")),
    "halfcheetah": Workload(
        "halfcheetah",
        ["training.stop_at_return=5000", "training.total_steps=6e5"],
        "seconds",
        ("sbx",),
    ),
}


def run(system: str, workload: Workload, *overrides: str) -> dict:
    system, _, backend = system.partition(" + ")
    chosen = [f"env.backend={backend}"] if backend else []
    return train(system, workload.preset, [*workload.overrides, *chosen, *overrides])


def warm(workload: Workload) -> None:
    algo = load_config(workload.preset, workload.overrides).algo
    steps = algo.learning_starts + 3 * algo.num_envs
    if algo.name in ("ppo", "appo"):
        steps = 2 * algo.num_envs * algo.rollout_steps
    for system in ("slipring", *(s for s in workload.systems if s != COLD)):
        if system.startswith("slipring") or (system == "sbx" and system in installed_peers()):
            run(system, workload, f"training.total_steps={steps}")


def compare(name: str, workload: Workload, rounds: int) -> list[dict]:
    rivals = [s for s in workload.systems if s.startswith("slipring") or s in installed_peers()]
    runs = {system: [] for system in ("slipring", *rivals)}
    for seed in range(rounds):
        for system, results in runs.items():
            # The peers seed environment i with seed + i, so near seeds share their episodes.
            results.append(run(system, workload, f"training.seed={1000 * seed}"))
            print(f"{name}, {system}: {results[-1][workload.figure]:,.1f}", file=sys.stderr)

    def median(system, key):
        return statistics.median(summary[key] for summary in runs[system])

    def speed(system):
        return median(system, workload.figure) ** (-1 if workload.figure == "seconds" else 1)

    return [
        {
            "workload": name,
            "system": system,
            "precision": runs[system][0]["precision"],
            "steps": int(median(system, "env_steps")),
            "figure": workload.figure.replace("_per_second", "/s"),
            "median": median(system, workload.figure),
            "our speed / its": speed("slipring") / speed(system),
        }
        for system in runs
    ]


def main(name="whole_run", workloads=WORKLOADS, description=__doc__):
    options = parser(name, description)
    options.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    options.add_argument("--rounds", type=int, default=3, help="0 only fills the caches")
    options.add_argument("--warm", action="store_true", help="the caches are filled already")
    options.add_argument("--without", nargs="+", default=[], help="systems to leave out")
    arguments, rows = options.parse_args(), []
    for key in arguments.workloads:
        systems = tuple(s for s in workloads[key].systems if s not in arguments.without)
        workload = replace(workloads[key], systems=systems)
        if not arguments.warm:
            warm(workload)
        rows += compare(key, workload, arguments.rounds) if arguments.rounds else []
    report(rows, arguments.out)


if __name__ == "__main__":
    main()
