"""Keeps non-finite numbers out of the rings, and so out of the replay and the normaliser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from slipring.data.layout import ObservationLayout

# A reward beyond this could overflow float32 when a window sums it.
LARGEST_REWARD = 1e35


class NonFiniteError(ValueError):
    pass


class Guard:
    """Checks one group's values. On a fault it saves the step to `evidence` and raises."""

    def __init__(
        self, layout: ObservationLayout, collector: str, first_env: int, evidence: Path
    ) -> None:
        self._layout, self._collector = layout, collector
        self._first_env, self._evidence = first_env, evidence
        self._floats = [leaf for leaf in layout.leaves if leaf.dtype.startswith("float")]
        # Packing keeps leaves of one width together, so one view a type covers them all.
        self._spans: dict[str, slice] = {}
        for leaf in self._floats:
            start = self._spans[leaf.dtype].start if leaf.dtype in self._spans else leaf.offset
            self._spans[leaf.dtype] = slice(start, leaf.end)

    def check_action(self, state: np.ndarray, action: np.ndarray) -> None:
        if not np.isfinite(action).all():
            self._fail("action", np.isfinite(action), {"state": state}, {"action": action})

    def check_step(self, observations: Mapping[str, np.ndarray], **others: np.ndarray) -> None:
        """Check the reward, if given, and the packed `observations` other than "state"."""
        reward = others.get("reward")
        if reward is not None and not np.abs(reward).max() < LARGEST_REWARD:
            self._fail("reward", np.abs(reward) < LARGEST_REWARD, observations, others)
        for name, packed in observations.items():
            if name != "state" and not self._looks_finite(packed):
                for leaf in self._floats:
                    if not (good := np.isfinite(leaf.view(packed))).all():
                        self._fail(f"observation {leaf.name!r}", good, observations, others)

    def _looks_finite(self, packed: np.ndarray) -> bool:
        return all(np.isfinite(packed[:, s].view(dtype)).all() for dtype, s in self._spans.items())

    def _fail(
        self,
        field: str,
        good: np.ndarray,
        observations: Mapping[str, np.ndarray],
        others: Mapping[str, np.ndarray],
    ) -> None:
        row = int(good.reshape(len(good), -1).all(1).argmin())
        values: dict[str, Any] = {name: array[row] for name, array in others.items()}
        for name, packed in observations.items():
            for leaf in self._layout.leaves:
                values[f"{name}.{leaf.name}"] = leaf.view(packed)[row]
        np.savez(self._evidence, **values)
        raise NonFiniteError(
            f"{self._collector}, environment {self._first_env + row}: {field} is not finite; "
            f"the step is saved in {self._evidence}"
        )
