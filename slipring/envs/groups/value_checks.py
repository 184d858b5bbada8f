"""The checks on the values that a group of environments gives, a whole step at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.layout import ACTION_INFO_KEYS, UNAVAILABLE, ObservationLayout
from slipring.envs.groups.protocol import ProtocolError, Step
from slipring.policies.actions import ActionSpec

# A simulation that reaches this has blown up, and float32 cannot hold the square of much more.
LARGEST = 1e18


class ValueChecks:
    """The checks on rewards, signals, and the parts of packed observations that a network reads."""

    def __init__(self, layout: ObservationLayout, actions: ActionSpec, arrays: Arrays) -> None:
        read = [layout.leaves[index] for index in sorted({*layout.actor, *layout.critic})]
        self._arrays, self._mask = arrays, layout.action_info_column(UNAVAILABLE)
        self._mask_columns = actions.mask_columns
        self._floats = [c for c in (*read, *layout.action_info) if c.dtype.startswith("float")]
        # Packing keeps leaves of one width together, so few views cover them all.
        self._spans: list[tuple[int, int, Any]] = []
        for leaf in sorted(self._floats, key=lambda leaf: leaf.offset):
            dtype, start = getattr(arrays.xp, leaf.dtype), leaf.offset
            if self._spans and self._spans[-1][1:] == (start, dtype):
                start = self._spans.pop()[0]
            self._spans.append((start, leaf.end, dtype))
        self._classes = []
        for leaf in (leaf for leaf in read if leaf.classes):
            low, count = np.transpose(leaf.classes).reshape(2, *leaf.shape)
            self._classes.append((leaf, arrays.adopt(low), arrays.adopt(low + count)))

    def _views(self, packed: Array) -> list[Array]:
        return [packed[:, start:end].view(dtype) for start, end, dtype in self._spans]

    def passes(self, step: Step) -> bool:
        """Whether all is well. On a device this waits for the step, and reads one flag."""
        xp, values = self._arrays.xp, [step.reward, *self._views(step.outcome)]
        if step.observation is not step.outcome:
            values += self._views(step.observation)
        values += step.signals.values()
        if step.points is not None:
            values.append(step.points)
        peaks = [xp.abs(array).max() for array in values]
        broken = [rows.any() for _, rows in self._violations(step.observation)]
        if self._arrays.deferred:
            return bool(
                xp.stack(
                    [*(p.float() < LARGEST for p in peaks), *map(xp.logical_not, broken)]
                ).all()
            )
        return all(float(peak) < LARGEST for peak in peaks) and not any(broken)

    def _violations(self, packed: Array) -> Iterator[tuple[str, Array]]:
        for leaf, low, end in self._classes:
            view = leaf.view(packed)
            outside = ((view < low) | (view >= end)).reshape(len(view), -1).any(1)
            yield f"observation {leaf.name!r} is not one of the classes of its space", outside
        if self._mask:
            cause = f"the {ACTION_INFO_KEYS[UNAVAILABLE]} allows no action in a live state"
            for part in self._mask_columns:
                yield cause, self._mask.view(packed)[:, part].all(1)

    def insist(self, packed: Array, live: np.ndarray, first_env: int) -> None:
        """Raises `ProtocolError` if a state in which an action is due rules every action out, or
        is outside its discrete space."""
        for cause, rows in self._violations(packed):
            if (found := to_numpy(rows) & live).any():
                raise ProtocolError(f"environment {first_env + found.argmax()}: {cause}")

    def bad_leaves(self, packed: Array) -> dict[str, np.ndarray]:
        """For each leaf of floats, the rows in which it is not finite."""
        rows = to_numpy(packed)
        return {f"observation {leaf.name!r}": bad_rows(leaf.view(rows)) for leaf in self._floats}

    def blank(self, packed: Array, which: Array) -> None:
        for view in self._views(packed):
            self._arrays.put_where(view, which[:, None], 0)


def bad_rows(values: np.ndarray) -> np.ndarray:
    """The mask of the rows that hold a NaN, or a value beyond `LARGEST`."""
    return ~(np.abs(values.reshape(len(values), -1), dtype=float) < LARGEST).all(1)
