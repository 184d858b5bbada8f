"""The parameters that a collector's environments should have now."""

from typing import Any

from slipring.configs.curriculum import Curriculum, values_at
from slipring.ipc.parameter_board import ParameterBoard, ParameterReader


class CurriculumFollower:
    """The curriculum's `values` at the run's steps, with those of `set_env` laid over them."""

    def __init__(self, curriculum: Curriculum, board: ParameterBoard) -> None:
        self._curriculum, self._board = curriculum, ParameterReader(board)
        self._seen: tuple[int, dict[str, Any]] | None = None
        self.values: dict[str, Any] = {}
        self.take_changes()

    def take_changes(self) -> dict[str, Any]:
        """Bring `values` up to date, in place. Returns those that changed."""
        if (latest := self._board.read()) == self._seen:
            return {}
        (steps, given), self._seen = latest, latest
        wanted, known = values_at(self._curriculum, steps) | given, self.values
        changes = {name: v for name, v in wanted.items() if name not in known or known[name] != v}
        known |= changes
        return changes
