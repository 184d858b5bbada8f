"""A buffer of packed observations, filled from an environment's own arrays."""

from typing import Any

import numpy as np

from slipring.data.layout import ObservationLayout


def to_numpy(value: Any) -> np.ndarray:
    """An array, or a tensor on any device, as a host array. Copies only across devices."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return np.asarray(value)


class PackedObservations:
    def __init__(self, layout: ObservationLayout, count: int) -> None:
        self.bytes = np.zeros((count, layout.nbytes), np.uint8)
        self._views = [(leaf, leaf.view(self.bytes)) for leaf in layout.leaves]

    def put(self, rows: int | slice, observation: Any) -> None:
        """Store one environment's observation, or with a slice those of a batch."""
        for leaf, view in self._views:
            value = to_numpy(leaf.pick(observation))
            expected = leaf.shape if isinstance(rows, int) else view.shape
            # Assignment would broadcast a wrong shape in silence.
            if value.shape != expected:
                raise ValueError(
                    f"observation {leaf.name!r} has shape {value.shape}, but its space and "
                    f"num_envs say {expected}"
                )
            view[rows] = value
