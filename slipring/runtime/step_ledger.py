"""Where every step went: once a run has ended, `env_steps = ingested + skipped + lost`."""

from collections.abc import Mapping, Sequence
from typing import Any

from slipring.ipc.ingress import IngressRing


class StepLedger:
    """The count of a run's environment steps, and of those that were skipped or lost."""

    def __init__(
        self, rings: Sequence[IngressRing], earlier: Mapping[str, Any], rows_saved: int
    ) -> None:
        """`earlier` is an earlier launch's last metrics line; its checkpoint may be newer."""
        self._rings = rings
        self._skipped_before: int = earlier.get("rows_skipped", 0)
        self._rows_before: int = max(
            earlier.get("env_steps", 0) - self._skipped_before,
            rows_saved + earlier.get("rows_lost", 0),
        )
        self._lost_by_collector = [0] * len(rings)
        self.restore_learner(rows_saved, 0)

    def close_collector(self, index: int) -> None:
        """The collector is gone, and with it any rows that it had not published."""
        counts = self._rings[index].counts()
        unpublished = counts.steps_taken - counts.rows_skipped - counts.rows_published
        self._lost_by_collector[index] = unpublished

    def close_collectors(self) -> None:
        for index in range(len(self._rings)):
            self.close_collector(index)

    def restore_learner(self, rows_saved: int, rows_released: int) -> None:
        """A learner starts from `rows_saved`, after this launch's rings gave out so many."""
        self._lost_by_learners = self._rows_before + rows_released - rows_saved

    def abandon_learner(self, rows_saved: int) -> None:
        """The run ends with no last save, so the rows still in the rings are lost too."""
        self.restore_learner(rows_saved, sum(r.counts().rows_published for r in self._rings))

    def totals(self) -> dict[str, int]:
        counts = [ring.counts() for ring in self._rings]
        before = self._rows_before + self._skipped_before
        return {
            "env_steps": before + sum(count.steps_taken for count in counts),
            "rows_skipped": self._skipped_before + sum(count.rows_skipped for count in counts),
            "rows_lost": self._lost_by_learners + sum(self._lost_by_collector),
        }
