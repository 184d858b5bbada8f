"""How far a learner has come: the counters that a checkpoint keeps."""

import statistics
from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Progress:
    # Environment steps that have reached this learner.
    steps: int = 0
    updates: int = 0
    # Those of them that changed nothing, because they were not finite.
    updates_skipped: int = 0
    rows_ingested: int = 0
    # The latest episodes' returns, oldest first.
    returns: list[float] = field(default_factory=list)

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None
