"""Environments that others wrote, each from only its id: train for a moment, evaluate and export.

It tries every id that Gymnasium registers, and a few from each of the other packages that are
installed: minigrid, highway-env, ale-py, shimmy[dm-control] and each family of envpool.
"""

import contextlib
import importlib.util
import math
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium

import slipring
from benchmarks.report import parser, report
from slipring.tools.evaluate_run import evaluate
from slipring.tools.export import export

PACKAGES = {
    "minigrid": ["MiniGrid-Empty-5x5-v0", "MiniGrid-DoorKey-8x8-v0", "BabyAI-GoToRedBall-v0"],
    "highway_env": ["highway-fast-v0", "parking-v0", "racetrack-v0"],
    "ale_py": ["ALE/Pong-v5", "ALE/Breakout-v5", "QbertNoFrameskip-v4"],
    "shimmy": [f"dm_control/{task}-v0" for task in ("cheetah-run", "fish-swim", "lqr-lqr_2_1")],
}
MOMENT = {
    "algo": {"num_envs": 2, "hidden_sizes": [16]},
    "training": {"total_steps": 40, "compile": False, "mode": "serial", "tensorboard": False},
}
MOMENT["training"] |= {"eval_max_steps": 10, "max_bad_share": 0, "num_collectors": 1}
# Either makes 40 updates.
REPLAY = {"learning_starts": 20, "batch_size": 8, "replay_capacity": 100}
PPO = {"name": "ppo", "rollout_steps": 10, "minibatches": 4}


def tasks(per_family: int) -> list[dict]:
    found = [{"id": name} for name in gymnasium.registry]
    for package, names in PACKAGES.items():
        if importlib.util.find_spec(package):
            found += [{"id": f"{package}:{name}"} for name in names]
    if importlib.util.find_spec("envpool"):
        from envpool.registration import registry

        families = {}
        for name, (module, *_) in registry.specs.items():
            families.setdefault(module, []).append(name)
        for names in families.values():
            chosen = names[:: math.ceil(len(names) / per_family)]
            found += [{"id": name, "backend": "envpool"} for name in chosen]
    return found


def attempt(algo: dict, env: dict) -> str:
    """`ok`, or what went wrong."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        keys = {"env": env, "training.run_dir": folder, "algo": algo}
        try:
            with contextlib.redirect_stderr(nowhere), contextlib.redirect_stdout(nowhere):
                assert slipring.launch(MOMENT, keys)["updates"] == 40
                assert len(evaluate(folder, episodes=2)["returns"]) == 2
                export(folder, Path(folder, "policy.onnx"))
        except slipring.ConfigError as error:
            if error.key in {f"algo.{key}" for key in REPLAY}:
                # Only PPO takes this action space.
                return attempt(PPO, env)
            return f"refused: {error.cause}"
        except Exception as error:
            return f"FAILED: {type(error).__name__}: {str(error)[-400:]}"
    return "ok"


def main():
    options = parser("environments", __doc__)
    options.add_argument("--per-family", type=int, default=2, help="of EnvPool's tasks")
    options.add_argument("--only", nargs="+", help="ids")
    options.add_argument("--ppo", action="store_true", help="for every action space")
    arguments, rows = options.parse_args(), []
    train = partial(attempt, PPO if arguments.ppo else REPLAY)
    chosen = [e for e in tasks(arguments.per_family) if e["id"] in (arguments.only or e["id"])]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for env, result in zip(chosen, pool.map(train, chosen), strict=True):
            rows.append({"backend": "gymnasium", **env, "result": " ".join(result.split())})
            print(*rows[-1].values(), flush=True)
    report([row for row in rows if row["result"] != "ok"], arguments.out, tried=len(rows))
    print(f"{sum(row['result'] == 'ok' for row in rows)} of {len(rows)} ran")
    raise SystemExit(any(row["result"].startswith("FAILED") for row in rows))


if __name__ == "__main__":
    main()
