"""A run's parts, built in this process for tests that drive them by hand."""

from slipring.configs.loader import load_config
from slipring.runtime.jobs import Jobs
from slipring.runtime.plan import make_plan
from tests.runs import config


class Parts:
    def __init__(self, folder, *args, **keys):
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self.plan = make_plan(load_config(config(folder, *args, **keys)))
        self.channels = self.plan.allocate()
        self.jobs = Jobs(self.plan, self.channels, folder, 0)
        self.records = []

    def _report(self, kind, **fields):
        self.records.append({"kind": kind, **fields})

    def collectors(self):
        count = self.plan.num_collectors
        return [self.jobs.collector(index, 0).build(self._report) for index in range(count)]

    def server(self):
        return self.jobs.server().build(self._report)

    def trainer(self):
        return self.jobs.learner().build(self._report)


def exhaust(*workers):
    """Step the workers until none can do more."""
    while any([worker.step() for worker in workers]):  # noqa: C419
        pass
