"""Means of the numbers in `info`, summed where they are and read now and then."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

# All in this mapping of `info` is logged, as Isaac Lab, mjlab and component tasks expect.
LOG = "log"
MOST_NAMES, MOST_LEVELS = 256, 8


class InfoMeans:
    """Running sums of the logged numbers in `info`: those under `keys`, and `info["log"]`."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self._totals: dict[str, list[Any]] = {}

    def read(self, info: Mapping[str, Any]) -> None:
        for key in self.keys:
            self._follow(key, info, key)
        if isinstance(log := info.get(LOG), Mapping):
            self._add_all("", log)

    def _follow(self, name: str, info: Mapping[str, Any], path: str) -> None:
        """Dots in `path` lead into nested mappings, unless a key has them."""
        if path in info:
            self._add(name, info, path)
            return
        first, _, rest = path.partition(".")
        if rest and isinstance(inner := info.get(first), Mapping):
            self._follow(name, inner, rest)

    def _add_all(self, prefix: str, values: Mapping[str, Any]) -> None:
        for key in values:
            if isinstance(key, str) and not key.startswith("_"):
                self._add(prefix + key, values, key)

    def _add(self, name: str, info: Mapping[str, Any], key: str) -> None:
        value, count = info[key], 1
        if isinstance(value, dict):
            if name.count(".") < MOST_LEVELS:
                self._add_all(f"{name}.", value)
            return
        if hasattr(value, "dtype"):
            if getattr(value.dtype, "kind", "f") not in "biuf":
                return
            if value.ndim:
                # Gymnasium's vectors say beside a value which environments gave it.
                value = value[info[f"_{key}"]] if f"_{key}" in info else value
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
