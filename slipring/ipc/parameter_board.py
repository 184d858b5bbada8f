"""What the environments' parameters follow: the run's steps, and the values that `set_env` gave.

The supervisor writes the values, as JSON on a board like that of the weights. The learner writes
the steps with each grant of credit, so in lock step they change at the same point of every run.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from slipring.ipc.arena import Arena
from slipring.ipc.weight_board import WeightBoard, WeightReader, WeightWriter

MOST_BYTES = 2**16


class ParameterBoard:
    """The shared count of steps, and the shared values."""

    def __init__(self, arena: Arena) -> None:
        self.steps = arena.reserve((1,), "int64")
        self.values = WeightBoard(arena, MOST_BYTES, "uint8")

    def publish(self, values: Mapping[str, Any]) -> None:
        """Raises `ValueError` if they take more than `MOST_BYTES`."""
        content, writer = json.dumps(values).encode(), WeightWriter(self.values)
        if len(content) > MOST_BYTES:
            raise ValueError(f"the values take more than the limit of {MOST_BYTES // 1024} KiB")
        writer.draft()[: len(content)] = np.frombuffer(content, np.uint8)
        writer.publish(len(content))


class ParameterReader:
    """One reader's end of the parameter board."""

    def __init__(self, board: ParameterBoard) -> None:
        self._steps, self._reader = board.steps.array(), WeightReader(board.values)
        self._buffer, self._values = np.zeros(MOST_BYTES, np.uint8), dict[str, Any]()

    def read(self) -> tuple[int, dict[str, Any]]:
        if (length := self._reader.read(self._buffer)) is not None:
            self._values = json.loads(self._buffer[:length].tobytes())
        return int(self._steps[0]), self._values
