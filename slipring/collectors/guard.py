"""Keeps non-finite numbers out of the ingress, and so out of the replay and the normaliser."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slipring.data.arrays import Array, Arrays, to_numpy
from slipring.data.layout import ObservationLayout
from slipring.ipc.pending import Pending

# A reward beyond this could overflow float32 when a window sums it.
LARGEST_REWARD = 1e35


class NonFiniteError(ValueError):
    pass


class Guard:
    """Checks one group's values. On a fault it saves the step to `evidence` and raises.

    On a device the verdict comes later, but ahead of the step's rows in the same `pending`.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        collector: str,
        first_env: int,
        evidence: Path,
        arrays: Arrays,
        pending: Pending,
    ) -> None:
        self._columns, self._collector = (*layout.leaves, *layout.offers), collector
        self._first_env, self._evidence = first_env, evidence
        self._arrays, self._pending = arrays, pending
        self._floats = [leaf for leaf in self._columns if leaf.dtype.startswith("float")]
        # Packing keeps leaves of one width together, so few views cover them all.
        self._spans: list[tuple[int, int, Any]] = []
        for leaf in sorted(self._floats, key=lambda leaf: leaf.offset):
            dtype, start = getattr(arrays.xp, leaf.dtype), leaf.offset
            if self._spans and self._spans[-1][1:] == (start, dtype):
                start = self._spans.pop()[0]
            self._spans.append((start, leaf.end, dtype))

    def check(self, observations: Mapping[str, Array], **others: Array) -> None:
        """Check the packed `observations` other than "state", and the action, reward or cost."""
        xp, good = self._arrays.xp, True
        for values in others.values():
            good = (xp.abs(values).max() < LARGEST_REWARD) & good
        for name, packed in observations.items():
            for start, end, dtype in self._spans if name != "state" else ():
                good = xp.isfinite(packed[:, start:end].view(dtype)).all() & good
        if self._arrays.deferred and good is not True:
            kept = ({k: self._arrays.copy(v) for k, v in d.items()} for d in (observations, others))
            self._pending.then(partial(self._judge, self._arrays.later(good), *kept))
        else:
            self._judge(good, observations, others)

    def _judge(
        self, good: Any, observations: Mapping[str, Array], others: Mapping[str, Array]
    ) -> None:
        if good:
            return
        values = {name: to_numpy(array) for name, array in others.items()}
        suspects = {name: np.abs(array) < LARGEST_REWARD for name, array in values.items()}
        for name, packed in observations.items():
            for leaf in self._columns:
                view = values[f"{name}.{leaf.name}"] = leaf.view(to_numpy(packed))
                if name != "state" and leaf in self._floats:
                    field = f"observation {leaf.name!r}"
                    suspects[field] = np.isfinite(view) & suspects.get(field, True)
        field, fine = next((name, fine) for name, fine in suspects.items() if not fine.all())
        row = int(fine.reshape(len(fine), -1).all(1).argmin())
        step: dict[str, Any] = {name: array[row] for name, array in values.items()}
        np.savez(self._evidence, **step)
        raise NonFiniteError(
            f"{self._collector}, environment {self._first_env + row}: {field} is not finite; "
            f"the step is saved in {self._evidence}"
        )
