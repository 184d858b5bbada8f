"""What a collector tells of its bad steps."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from slipring.data.arrays import Array, to_numpy
from slipring.data.layout import ObservationLayout
from slipring.envs.groups.checked import BadStep

# After so many, only every power of two is logged.
LOGGED = 16
_PACKED = ("state", "next_state", "reset")
_log = logging.getLogger(__name__)


class BadStepLog:
    """A collector's log of bad steps.

    The first is named on the console, and its values are saved.
    """

    def __init__(
        self, name: str, layout: ObservationLayout, file: Path | None, warn: Callable[[str], None]
    ) -> None:
        self._name, self._layout, self._file, self._warn = name, layout, file, warn
        self._count = 0

    def add(self, bad: BadStep, **inputs: Array) -> None:
        """`inputs` are the `[N, ...]` state and action of the step."""
        self._count += 1
        if self._count <= LOGGED or self._count.bit_count() == 1:
            _log.warning("Bad step %d, in %s", self._count, bad.cause, exc_info=bad.error)
        if self._count == 1:
            values = bad.values | {name: to_numpy(rows)[bad.row] for name, rows in inputs.items()}
            self._warn(
                f"{self._name}, {bad.cause}{self._save(values)}. Such episodes are dropped, and "
                "counted in episodes_dropped."
            )

    def _save(self, values: dict[str, Any]) -> str:
        for name in values.keys() & _PACKED:
            packed = values.pop(name)
            for leaf in (*self._layout.leaves, *self._layout.action_info):
                values[f"{name}.{leaf.name}"] = leaf.view(packed)
        if self._file is None:
            return ""
        try:
            np.savez(self._file, **values)
        except OSError:
            return ""
        return f"; the step is saved in {self._file}"
