"""A run's parts, built in this process for tests that drive them by hand."""

import dataclasses

import torch

from slipring.configs.loader import load_config
from slipring.learner.updater import Updater
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.plan import make_plan
from tests.runs import config

# Each algorithm, with the options that change its graph most.
UPDATES = {
    "sac": {"atoms": 11, "layer_norm": True, "cost_budget": 1, "normalize_observations": True},
    "td3": {"name": "td3", "factory": "tasks:Ramp", "normalize_observations": True},
    # Not dueling: a candidate's bias then has no true gradient, and Adam follows its rounding.
    "dqn": {"factory": "tasks:Shop", "heads": 2, "prioritized": True, "dueling": False},
    "images": {"name": "sac", "factory": "tasks:Echo", "kwargs": {"observations": "everything"}},
}


class Parts:
    def __init__(self, folder, *args, **keys):
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self.plan = make_plan(load_config(config(folder, *args, **keys)))
        self.channels = self.plan.allocate()
        self.jobs = Jobs(self.plan, self.channels, Machine(launch=0, run_dir=folder))
        self.records = []
        self._report = self.records.append

    def collectors(self):
        count = self.plan.topology.num_collectors
        return [self.jobs.collector(index, 0).build(self._report) for index in range(count)]

    def server(self):
        return self.jobs.server().build(self._report)

    def trainer(self):
        return self.jobs.learner().build(self._report)


def random_rows(schema, count=64):
    """Values from 0 to 3 in every field; for a discrete action, 0 or 1."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.zeros(count, schema.nbytes, dtype=torch.uint8)
    for name, part in schema.unpack(rows, list).items():
        for view in part if isinstance(part, list) else [part]:
            values = torch.rand(view.shape, generator=generator) * 3
            binary = view.dtype == torch.bool or (
                name.endswith("action") and schema.layout.action_info
            )
            view.copy_(values > 2 if binary else values)
    return rows


def filled_updater(run_dir, *task, guarded=False, **keys):
    plan = Parts(run_dir, *task, **keys).plan.learner.updater
    updater = Updater(dataclasses.replace(plan, guarded=guarded))
    updater.add(random_rows(plan.schema))
    return updater


def exhaust(*workers):
    """Step the workers until none can do more."""
    while any([worker.step() for worker in workers]):  # noqa: C419
        pass
