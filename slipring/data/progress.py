"""How far a learner has come: the counters that a checkpoint keeps."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Progress:
    """A learner's counters, which a checkpoint keeps."""

    # Environment steps that have reached this learner.
    steps: int = 0
    updates: int = 0
    # Those of them that changed nothing, because they were not finite or had too few rows.
    updates_skipped: int = 0
    rows_ingested: int = 0
    # Those that hindsight added, which are not among the ingested.
    rows_relabelled: int = 0
    # The fields of the run's `RecentScore`.
    mean_return: float | None = None
    success_rate: float | None = None
    complete: bool = False
    # Only an evaluation has these.
    mean_length: float | None = None
    final_info: dict[str, float] = field(default_factory=dict)
