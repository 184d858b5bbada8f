"""Means of the numbers in `info`, summed where they are and read now and then."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

# All in this mapping of `info` is logged, as Isaac Lab, mjlab and component tasks expect.
LOG = "log"
MOST_NAMES = 256


class Scalars:
    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._totals: dict[str, list[Any]] = {}

    def read(self, info: Mapping[str, Any]) -> None:
        for key in self.keys:
            if key in info:
                self._add(key, info)
        if isinstance(log := info.get(LOG), Mapping):
            for key in log:
                if isinstance(key, str) and not key.startswith("_"):
                    self._add(key, log)

    def _add(self, name: str, info: Mapping[str, Any]) -> None:
        value, count = info[name], 1
        if hasattr(value, "dtype"):
            if getattr(value.dtype, "kind", "f") not in "biuf":
                return
            if value.ndim:
                # Gymnasium's vectors say beside a value which environments gave it.
                value = value[info[f"_{name}"]] if f"_{name}" in info else value
                value, count = value.sum(), math.prod(value.shape)
        elif not isinstance(value, int | float):
            return
        if (total := self._totals.get(name)) is not None:
            total[:] = total[0] + value, total[1] + count
        elif len(self._totals) < MOST_NAMES:
            self._totals[name] = [0.0 + value, count]

    def take(self) -> dict[str, tuple[float, int]]:
        """Each name's sum and count since the last call. Waits for the device."""
        totals, self._totals = self._totals, {}
        pairs = {name: (float(total), count) for name, (total, count) in totals.items()}
        return {name: pair for name, pair in pairs.items() if pair[1] and math.isfinite(pair[0])}
