"""The steps that the quadruped needs for a changed reward, from scratch and from a trained run."""

import statistics
import tempfile
from pathlib import Path

import slipring
from benchmarks.report import parser, report
from slipring.health.files import read_metrics

# A tighter tolerance on the speed, and five times the cost of jerk.
CHANGED = "env.components={speed: {tolerance: 0.15}, jerk: {weight: -0.15, min_value: -0.4}}"
SCORED = ["training.eval_interval=20000", "training.eval_episodes=32"]


def curve(folder, steps, *overrides):
    keys = [f"training.run_dir={folder}", f"training.total_steps={steps}", "training.mode=serial"]
    slipring.launch("quadruped", [*keys, "training.num_collectors=1", *overrides])
    lines = read_metrics(folder)
    return [
        (line["eval_env_steps"], line["eval_return"]) for line in lines if "eval_return" in line
    ]


def main():
    options = parser("fine_tuning", __doc__)
    options.add_argument("--steps", type=int, default=600_000)
    arguments = options.parse_args()
    steps = arguments.steps
    with tempfile.TemporaryDirectory() as folder:
        curve(first := Path(folder, "first"), steps)
        curves = {
            "from scratch": curve(Path(folder, "fresh"), steps, CHANGED, *SCORED),
            "fine-tuned": curve(
                Path(folder, "tuned"), steps // 3, CHANGED, *SCORED, f"training.init_from={first}"
            ),
        }
    # What the fresh run ends at: the mean of its last five evaluations.
    target = statistics.fmean(score for _, score in curves["from scratch"][-5:])
    rows = [
        {"run": name, "target": target, "steps": next((s for s, r in points if r >= target), None)}
        for name, points in curves.items()
    ]
    report(rows, arguments.out, curves=curves)


if __name__ == "__main__":
    main()
