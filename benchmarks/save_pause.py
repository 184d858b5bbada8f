"""How long a periodic save stops the learner, with a replay of a million rows."""

import contextlib
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.report import parser, report
from slipring.configs.loader import load_config
from slipring.learner.learner import Learner
from slipring.learner.saver import CheckpointSaver
from slipring.learner.updater import Updater
from slipring.runtime.plan import make_plan


def main():
    options = parser("save_pause", __doc__)
    options.add_argument("--tasks", nargs="+", default=["HalfCheetah-v5", "Ant-v5", "Humanoid-v5"])
    arguments, rows = options.parse_args(), []
    for task in arguments.tasks:
        plan = make_plan(
            load_config({"env": {"id": task}}, ["algo.name=sac", "training.device=cpu"])
        )
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(plan.allocate()) as shared:
            part = plan.learner
            learner = Learner(part.learner, Updater(part.updater), shared)
            saver = CheckpointSaver(
                learner, Path(folder), plan.learner.stored, shared.learner_bell.ring
            )
            block = torch.randint(256, (10_000, plan.schema.nbytes), dtype=torch.uint8)
            for new_rows in (1_000_000, 100_000):
                for _ in range(new_rows // len(block)):
                    learner.updater.add(block)
                began = time.monotonic()
                saving = saver.save()
                paused = time.monotonic() - began
                saving.result()
                figures = {"pause, ms": paused * 1000, "on disk after, s": time.monotonic() - began}
                sizes = {"row bytes": plan.schema.nbytes, "new rows": new_rows}
                rows.append({"task": task, **sizes, **figures})
            saver.close()
    report(rows, arguments.out)


if __name__ == "__main__":
    main()
