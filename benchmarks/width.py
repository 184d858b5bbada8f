"""SAC and TD3 on tasks and sizes drawn at random, beside SBX, which is the fastest peer for them.

Draw n of a seed is always the same. Rates run from the first update to the last, so neither side's
compiling counts.
"""

import math
import random
import statistics
import sys

from benchmarks.report import parser, report
from benchmarks.systems import train
from benchmarks.whole_run import settings

# The multiplications in all of a run's passes over one network, and the limits on its updates.
WORK, LEAST_UPDATES, MOST_UPDATES = 2e10, 100, 4000


def draw(generator: random.Random) -> dict:
    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    envs = between(1, 64)
    return {
        "algorithm": generator.choice(["sac", "td3"]),
        "observations": between(3, 400),
        "actions": between(1, 24),
        "hidden": [between(48, 512)] * generator.choice([2, 2, 3]),
        "batch": between(48, 1024),
        "envs": envs,
        "updates": math.ceil(envs / between(1, 8)),
    }


def overrides(drawn: dict) -> list[str]:
    hidden, envs = drawn["hidden"], drawn["envs"]
    row = hidden[0] * (drawn["observations"] + drawn["actions"] + sum(hidden[1:]))
    updates = min(max(WORK / (row * drawn["batch"]), LEAST_UPDATES), MOST_UPDATES)
    return settings(
        envs,
        drawn["updates"],
        envs * math.ceil(updates / drawn["updates"]),
        "env.id=null",
        "env.factory=benchmarks.tasks:Drift",
        f"env.kwargs={{size: {drawn['observations']}, actions: {drawn['actions']}}}",
        f"algo.name={drawn['algorithm']}",
        f"algo.hidden_sizes={hidden}",
        f"algo.batch_size={drawn['batch']}",
        "algo.replay_capacity=1e5",
    )


def main():
    options = parser("width", __doc__)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--draws", type=int, default=20)
    options.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    arguments, rows = options.parse_args(), []
    generator = random.Random(arguments.seed)
    for drawn in (draw(generator) for _ in range(arguments.draws)):
        keys = [*overrides(drawn), f"training.precision={arguments.precision}"]
        ours, its = (train(system, "halfcheetah", keys) for system in ("slipring", "sbx"))
        rates = {"slipring": ours["steps_per_second"], "sbx": its["steps_per_second"]}
        sizes = {"hidden": "x".join(map(str, drawn["hidden"])), "precision": ours["precision"]}
        rows.append(drawn | sizes | rates | {"ratio": rates["slipring"] / rates["sbx"]})
        print(rows[-1], file=sys.stderr)
    report(rows, arguments.out)
    ratios = sorted(row["ratio"] for row in rows)
    print(f"From {ratios[0]:.2f}x to {ratios[-1]:.2f}x; median {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
