"""Means of the numbers in `info`, over steps and over episodes' last steps.

They are summed where they are, and read now and then.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slipring.data.arrays import Array, Arrays

# All in this mapping of `info` is logged, as Isaac Lab, mjlab and component tasks expect.
LOG = "log"
MOST_NAMES, MOST_LEVELS = 256, 8

# Takes a name, a number or an array of them, and the mask of the environments that gave it, if any.
_Sink = Callable[[str, Any, Any], None]
# What is read in another way, and what EnvPool numbers its environments by.
_NOT_RESULTS = (LOG, "env_id", "players")


class Sums:
    """A running sum and count for each of some names."""

    def __init__(self) -> None:
        self._totals: dict[str, list[Any]] = {}

    def add(self, name: str, value: Any, count: Any) -> None:
        if (total := self._totals.get(name)) is not None:
            total[:] = total[0] + value, total[1] + count
        elif len(self._totals) < MOST_NAMES:
            self._totals[name] = [0.0 + value, count]

    def add_ends(self, numbers: Mapping[str, Any], ended: Array, arrays: Arrays) -> None:
        """Add a step's `final_info`, for the environments whose episodes `ended`."""
        for name, values in numbers.items():
            given = ended & (values == values)
            self.add(name, arrays.xp.where(given, values, 0.0).sum(), given.sum())

    def take(self) -> dict[str, tuple[float, int]]:
        """Each name's sum and count since the last call. Waits for the device."""
        totals, self._totals = self._totals, {}
        pairs = {name: (float(total), int(count)) for name, (total, count) in totals.items()}
        return {name: pair for name, pair in pairs.items() if pair[1] and math.isfinite(pair[0])}


class InfoMeans(Sums):
    """Running sums of the logged numbers in `info`: those under `keys`, and `info["log"]`."""

    def __init__(self, keys: Sequence[str], *, all_at_end: bool = False) -> None:
        """With `all_at_end`, an episode's last step gives every number that its `info` has."""
        super().__init__()
        self.keys, self._all_at_end = keys, all_at_end

    def read(self, info: Mapping[str, Any]) -> None:
        self._visit_logged(info, self._add_step)

    def _add_step(self, name: str, value: Any, given: Any) -> None:
        if getattr(value, "ndim", 0):
            value = value if given is None else value[given]
            self.add(name, value.sum(), math.prod(value.shape))
        else:
            self.add(name, value, 1)

    def at_end(self, info: Mapping[str, Any], count: int, arrays: Arrays) -> dict[str, Any]:
        """The numbers in the `info` of a step that ends episodes of some of `count` environments.

        Each is one number for all, or a new `[count]` with NaN where an environment gave none.
        """
        found: dict[str, Any] = {}

        def keep(name: str, value: Any, given: Any) -> None:
            if not hasattr(value, "shape"):
                found[name] = float(value)
            elif tuple(value.shape) in ((), (count,), (count, 1)):
                values = arrays.copy(arrays.adopt(value, "float64").reshape(-1))
                if given is not None:
                    values = arrays.xp.where(arrays.adopt(given), values, math.nan)
                found[name] = values

        if self._all_at_end:
            _visit_all(
                "", {key: value for key, value in info.items() if key not in _NOT_RESULTS}, keep
            )
        self._visit_logged(info, keep)
        return found

    def _visit_logged(self, info: Mapping[str, Any], sink: _Sink) -> None:
        for key in self.keys:
            _follow(key, info, key, sink)
        if isinstance(log := info.get(LOG), Mapping):
            _visit_all("", log, sink)


def _follow(name: str, info: Mapping[str, Any], path: str, sink: _Sink) -> None:
    """Dots in `path` lead into nested mappings, unless a key has them."""
    if path in info:
        _visit(name, info, path, sink)
        return
    first, _, rest = path.partition(".")
    if rest and isinstance(inner := info.get(first), Mapping):
        _follow(name, inner, rest, sink)


def _visit_all(prefix: str, values: Mapping[str, Any], sink: _Sink) -> None:
    for key in values:
        if isinstance(key, str) and not key.startswith("_"):
            _visit(prefix + key, values, key, sink)


def _visit(name: str, info: Mapping[str, Any], key: str, sink: _Sink) -> None:
    value = info[key]
    if isinstance(value, dict):
        if name.count(".") < MOST_LEVELS:
            _visit_all(f"{name}.", value, sink)
    elif hasattr(value, "dtype"):
        if getattr(value.dtype, "kind", "f") in "biuf":
            # Gymnasium's vectors say beside a value which environments gave it.
            sink(name, value, info.get(f"_{key}") if value.ndim else None)
    elif isinstance(value, int | float):
        sink(name, value, None)
