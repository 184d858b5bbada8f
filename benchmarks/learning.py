"""Return against steps, over seeds, for the presets and beside Stable-Baselines3.

Each run is kept in benchmarks/results/curves/ and not made again, so the work can be split up.
"""

import json
import statistics
from dataclasses import dataclass, field

from benchmarks.report import RESULTS, parser, report
from benchmarks.systems import PEERS, train
from slipring.tools.plots import Curve, draw_panels


@dataclass(frozen=True)
class Study:
    preset: str
    overrides: list[str] = field(default_factory=list)
    # The return to pass, by the mean of the last 10 episodes.
    target: float | None = None
    # Peers, and other settings of Slipring, to compare with.
    rivals: dict[str, list[str]] = field(default_factory=dict)


def _steps(count):
    return [f"training.total_steps={count}", "training.stop_at_return=null"]


_SMALLER = ["algo.num_envs=64", "algo.batch_size=512", "algo.hidden_sizes=[128,64,32]"]
_SMALLER += ["algo.critic_hidden_sizes=[192,96,48]", "algo.learning_rate=1e-3"]
_SMALLER += ["algo.learning_starts=2048", "algo.replay_capacity=1e6"]
_PENDULUM = ["env.id=Pendulum-v1", "env.backend=tensor"]
_PPO_BACKENDS = {"HalfCheetah": "mujoco", "Hopper": "mujoco", "Walker2d": "gymnasium"}
STUDIES = {
    "pendulum": Study("pendulum", _steps(16_000), -200, {"sb3": []}),
    "halfcheetah": Study("halfcheetah", _steps(300_000), 5000, {"sb3": []}),
    "hopper": Study("hopper", _steps(300_000), None, {"sb3": []}),
    "pendulum-tensor": Study("pendulum-tensor", [], -200),
    "halfcheetah-envpool": Study("halfcheetah-envpool", ["training.stop_at_return=5000"], 5000),
    "ant": Study("ant", ["training.total_steps=3e5"], None),
    "pendulum-td3": Study("pendulum-td3", [], -200),
    "halfcheetah-td3": Study("halfcheetah-td3", ["training.stop_at_return=5000"], 5000),
    "cartpole": Study("cartpole", [], 475),
    "acrobot": Study("acrobot", [], -100),
    "taxi": Study("taxi", [], 7),
    "chain": Study(
        "chain",
        [],
        9.9,
        {
            "epsilon-greedy": [
                "algo.heads=1",
                "algo.prior_scale=0",
                "algo.epsilon=0.1",
                "algo.epsilon_steps=30000",
            ]
        },
    ),
    "cruise": Study(
        "cruise", [], None, {"no budget": ["algo.cost_budget=null", "env.log_info=[cost]"]}
    ),
    "catch": Study("catch", [], 0.9),
    **{
        f"{task.lower()}-ppo": Study("mujoco-ppo", [f"env.id={task}-v5", f"env.backend={backend}"])
        for task, backend in _PPO_BACKENDS.items()
    },
    "cartpole-ppo": Study("cartpole-ppo", [], 475, {"appo": ["algo.name=appo"]}),
    "large-batch-pendulum": Study(
        "large-batch",
        [*_SMALLER, *_PENDULUM, "training.total_steps=2e5", "training.stop_at_return=-200"],
        -200,
    ),
    "large-batch-halfcheetah": Study(
        "large-batch", [*_SMALLER, "training.total_steps=6e5", "training.stop_at_return=3000"], 3000
    ),
}


def outcome(name: str, system: str, seed: int) -> dict:
    study, path = STUDIES[name], RESULTS / "curves" / f"{name}-{system}-{seed}.json"
    if not path.exists():
        overrides = [*study.overrides, *study.rivals.get(system, []), f"training.seed={seed}"]
        result = train(system if system in PEERS else "slipring", study.preset, overrides)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def last_quarter(curve: list) -> float:
    return statistics.fmean(
        v for steps, v in curve if v is not None and steps >= 0.75 * curve[-1][0]
    )


def main():
    options = parser("learning", __doc__)
    options.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options.add_argument("--plot", default=RESULTS / "learning.png")
    arguments, rows, panels = options.parse_args(), [], {}
    for name in arguments.studies:
        study = STUDIES[name]
        for system in ("slipring", *study.rivals):
            runs = [outcome(name, system, seed) for seed in arguments.seeds]
            figure = "costs" if runs[0].get("costs") else "curve"
            row = {"study": name, "system": system, "target": study.target}
            if study.target is not None:
                passed = (
                    next(
                        (f"{s:,}" for s, v in run["curve"] if v is not None and v > study.target),
                        "never",
                    )
                    for run in runs
                )
                row["steps to pass it"] = "; ".join(passed)
            row["last quarter"] = "; ".join(f"{last_quarter(run[figure]):,.4g}" for run in runs)
            rows.append(row)
            title = f"{name}: {'cost a step' if figure == 'costs' else 'return'}"
            curves = [Curve.of(run[figure]) for run in runs]
            panels.setdefault((title, "steps"), {})[system] = curves
    report(rows, arguments.out)
    draw_panels(panels, arguments.plot)


if __name__ == "__main__":
    main()
