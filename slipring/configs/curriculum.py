"""`env.curriculum`: named values that follow a run's steps."""

import bisect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from slipring.configs import rules
from slipring.configs.errors import ConfigError

# For each name, its `[step, value]` points in order of step.
Curriculum = Mapping[str, list[list[Any]]]


def read_curriculum(key: str, given: Any) -> dict[str, list[list[Any]]]:
    """The rule for a curriculum. A name takes values by step, such pairs, or one value."""
    found = dict(dotted_entries("", rules.mapping(key, given)))
    return {name: _points(f"{key}.{name}", v) for name, v in found.items() if v is not None}


def dotted_entries(prefix: str, tree: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Values by dotted name, since an override gives such a name as nested mappings."""
    for name, value in tree.items():
        if (
            isinstance(value, dict)
            and value
            and not any(str(k)[:1] in "-0123456789" for k in value)
        ):
            yield from dotted_entries(f"{prefix}{name}.", value)
        else:
            yield f"{prefix}{name}", value


def _points(key: str, given: Any) -> list[list[Any]]:
    if isinstance(given, dict):
        given = [list(point) for point in given.items()]
    if not isinstance(given, list) or not all(isinstance(p, list) and len(p) == 2 for p in given):
        given = [[0, given]]
    if not given:
        raise ConfigError(key, "expected values by step, such as {0: 0.1, 50000: 1.0}")
    points = [[rules.count(0)(key, step), plain_value(key, value)] for step, value in given]
    return sorted(points, key=lambda point: point[0])


def plain_value(key: str, value: Any) -> Any:
    """`value` as JSON holds it. Raises `ConfigError` if it has no such form."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda item: item.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise ConfigError(key, "expected finite numbers, text, flags or lists of them") from None


def values_at(curriculum: Curriculum, steps: float) -> dict[str, Any]:
    """Each name's value after so many steps. Numbers move in a line, and other values jump."""
    values = {}
    for name, points in curriculum.items():
        passed = bisect.bisect_right(points, steps, key=lambda point: point[0])
        (start, old), (end, new) = points[max(0, passed - 1)], points[min(passed, len(points) - 1)]
        values[name] = _between(old, new, (steps - start) / (end - start)) if end > start else old
    return values


def _between(old: Any, new: Any, share: float) -> Any:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_between(a, b, share) for a, b in zip(old, new, strict=True)]
    if old != new and {type(old), type(new)} <= {int, float}:
        return old + share * (new - old)
    return old
