"""How far a learner has come: the counters that a checkpoint keeps."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Progress:
    """A learner's counters, which a checkpoint keeps."""

    # Environment steps that have reached this learner.
    steps: int = 0
    updates: int = 0
    # Those of them that changed nothing, because they were not finite.
    updates_skipped: int = 0
    rows_ingested: int = 0
    # The fields of the run's `RecentScore`.
    mean_return: float | None = None
    success_rate: float | None = None
    complete: bool = False
