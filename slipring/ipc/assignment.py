"""Which worker of its role a worker is."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """One life of one worker. All else that it needs is its role's spec, which the plan holds."""

    name: str
    # A collector's number on its machine, or a learner's rank.
    index: int
    # How often the run was resumed, and how often this worker was replaced since.
    launch: int
    epoch: int
    # The number, over the whole run, of this machine's first environment.
    first_env: int
    # None on a cluster's node, which keeps no files.
    run_dir: Path | None

    def among_logs(self, name: str) -> Path | None:
        return self.run_dir and self.run_dir / "logs" / name
