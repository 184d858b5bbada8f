"""Trains a preset on several seeds, and gives the step at which each first passes a return."""

import json
import tempfile
from pathlib import Path

from benchmarks.report import parser, report
from slipring import launch


def main():
    options = parser("learning", __doc__)
    options.add_argument("preset")
    options.add_argument("--target", type=float, required=True, help="mean of the last 10 episodes")
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options.add_argument("--set", nargs="+", default=[], metavar="key=value")
    arguments, rows, curves = options.parse_args(), [], {}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            keys = {"seed": seed, "run_dir": folder, "stop_at_return": arguments.target}
            overrides = [*arguments.set, *(f"training.{k}={v}" for k, v in keys.items())]
            summary = launch(arguments.preset, overrides)
            lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            curves[seed] = [(line["env_steps"], line["mean_return"]) for line in lines]
        mean = summary["mean_return"]
        rows.append(
            {
                "seed": seed,
                "passed": mean is not None and mean > arguments.target,
                "steps": summary["env_steps"],
                "return": mean,
                "seconds": summary["wall_seconds"],
            }
        )
    report(rows, arguments.out, curves=curves)


if __name__ == "__main__":
    main()
