"""A long run with a wrapping replay and frequent saves: memory and descriptors should stay flat."""

import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.report import parser, report
from tests.runs import Launcher, config

SETTLE_S, LOOK_EVERY_S = 60, 5
MOST_GROWTH_MIB = 5


def main():
    options = parser("soak", __doc__)
    options.add_argument("--minutes", type=float, default=60)
    arguments, looks = options.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        keys = {"total_steps": 10**12, "replay_capacity": 20_000, "checkpoint_interval_s": 10}
        keys |= {"num_envs": 8, "num_collectors": 2, "n_step": 3, "compile": "auto"}
        keys |= {"hidden_sizes": [64, 64], "batch_size": 64, "normalize_observations": True}
        with Launcher(config(Path(folder, "run"), kwargs={"step_s": 0.002}, **keys)) as run:
            run.health(seconds=600)
            time.sleep(SETTLE_S)
            end = time.monotonic() + 60 * arguments.minutes
            while time.monotonic() < end:
                for entry in run.health()["processes"]:
                    descriptors = psutil.Process(entry["pid"]).num_fds()
                    looks[entry["name"]].append((entry["rss_bytes"] / 2**20, descriptors))
                time.sleep(LOOK_EVERY_S)
            run.process.terminate()
            summary = run.finish(143)

    rows = []
    for name, series in looks.items():
        row, tenth = {"process": name}, max(1, len(series) // 10)
        for when, part in {"first": series[:tenth], "last": series[-tenth:]}.items():
            row[f"MiB, {when} tenth"] = statistics.median(memory for memory, _ in part)
            row[f"descriptors, {when} tenth"] = statistics.median_low(count for _, count in part)
        rows.append(row)
    report(rows, arguments.out, summary=summary, looks=looks)
    print({key: summary[key] for key in ("env_steps", "updates", "restarts", "rows_lost")})
    for row in rows:
        assert row["MiB, last tenth"] - row["MiB, first tenth"] < MOST_GROWTH_MIB, row
        assert row["descriptors, last tenth"] == row["descriptors, first tenth"], row
    assert summary["restarts"] == 0


if __name__ == "__main__":
    main()
