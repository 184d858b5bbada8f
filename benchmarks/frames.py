"""A full replay of Pong's frames: its size in memory and on disk, and whether it is exact.

Random play fills a learner's replay. It is saved, and restored into another learner, whose rows are
compared by checksum with those that the collector made.
"""

import gc
import tempfile
import time
import zlib
from pathlib import Path

import psutil

from benchmarks.report import parser, report
from slipring.configs.loader import load_config
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.plan import make_plan


def main():
    options = parser("frames", __doc__)
    options.add_argument("--rows", type=int, default=1_000_000)
    arguments = options.parse_args()
    keys = [f"{key}={arguments.rows}" for key in ("training.total_steps", "algo.learning_starts")]
    keys += [f"algo.replay_capacity={arguments.rows}", "training.compile=false"]
    keys += ["training.num_collectors=1", "training.device=cpu", "training.mode=serial"]
    plan, checksum = make_plan(load_config("pong", keys)), 0
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(plan, plan.allocate(), Machine(launch=0, run_dir=Path(folder)))
        collector, worker = (
            job.build(lambda _: None) for job in (jobs.collector(0), jobs.learner())
        )
        replay = worker._learner.updater.replay

        def add(rows, store=replay.add):
            nonlocal checksum
            checksum = zlib.crc32(rows.numpy().data, checksum)
            store(rows)

        replay.add = add
        while worker.state != "done":
            collector.step()
            worker.step()
        began = time.monotonic()
        worker._saver.save().result()
        row = {
            "rows": len(replay),
            "process, GiB": psutil.Process().memory_info().rss / 2**30,
            "disk, GiB": sum(path.stat().st_size for path in Path(folder).rglob("*")) / 2**30,
            "save, s": time.monotonic() - began,
        }
        worker.close()
        del worker, replay, add
        gc.collect()

        began = time.monotonic()
        replay, restored = jobs.learner().build(lambda _: None)._learner.updater.replay, 0
        row["restore, s"] = time.monotonic() - began
        for start in range(replay.first, replay.written, 64):
            rows = replay.read(start, min(start + 64, replay.written))
            restored = zlib.crc32(rows.numpy().data, restored)
    report([row | {"exact": restored == checksum}], arguments.out)


if __name__ == "__main__":
    main()
