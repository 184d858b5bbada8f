"""`deterministic` beside `async` and `serial`: its speed, and its weights under random CPU load."""

import hashlib
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.report import parser, report
from benchmarks.whole_run import WORKLOADS
from slipring import launch
from slipring.storage import checkpoints

SHORTER = {"update-bound": 2048, "mixed": 41_024}


def train(workload: str, mode: str) -> tuple[float, str]:
    """Steps a second, and a digest of the final networks, optimizers and generator."""
    preset, overrides = WORKLOADS[workload].preset, WORKLOADS[workload].overrides
    with tempfile.TemporaryDirectory() as folder:
        settings = {"mode": mode, "run_dir": folder, "total_steps": SHORTER[workload]}
        settings["compile"] = "true"
        summary = launch(preset, [*overrides, *(f"training.{k}={v}" for k, v in settings.items())])
        state = next(checkpoints.readable(Path(folder))).state()
    digest = hashlib.sha256(b"".join(state[name].numpy().tobytes() for name in sorted(state)))
    return summary["steps_per_second"], digest.hexdigest()[:12]


def burn(seed: int) -> None:
    choices = random.Random(seed)
    while True:
        until = time.monotonic() + choices.random() * 0.1
        while time.monotonic() < until:
            pass
        time.sleep(choices.random() * 0.1)


def main():
    options = parser("modes", __doc__)
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--loaded-runs", type=int, default=5)
    arguments, rows = options.parse_args(), []
    for workload in SHORTER:
        runs = {"async": [], "deterministic": [], "serial": []}
        for _ in range(arguments.rounds):
            for mode, results in runs.items():
                results.append(train(workload, mode))
        loaded = runs["deterministic, under load"] = []
        for seed in range(arguments.loaded_runs if workload == "mixed" else 0):
            spawn = multiprocessing.get_context("spawn")
            with spawn.Pool(1 + seed % 2) as burners:
                burners.map_async(burn, [seed, -seed - 1], chunksize=1)
                loaded.append(train(workload, "deterministic"))
        rates = {mode: statistics.median(r for r, _ in done) for mode, done in runs.items() if done}
        rows += [
            {
                "workload": workload,
                "mode": mode,
                "runs": len(runs[mode]),
                "steps/s": rate,
                "of async": rate / rates["async"],
                "equal to serial": sum(digest == runs["serial"][0][1] for _, digest in runs[mode]),
            }
            for mode, rate in rates.items()
        ]
    report(rows, arguments.out)
    assert all(row["equal to serial"] == row["runs"] for row in rows if row["mode"] != "async")


if __name__ == "__main__":
    main()
