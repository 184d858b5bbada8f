"""The few operations that numpy and torch spell differently.

With them the collector's code is written once: on numpy for the host, where it is fastest and
needs no torch, and on tensors for a GPU, where no operation may wait for a value.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# A numpy array or a tensor, as the `Arrays` in use makes them.
Array = Any


def to_numpy(value: Any) -> np.ndarray:
    """An array, or a tensor on any device, as a host array. Copies only across devices."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return np.asarray(value)


def map_arrays(change: Callable[[Array], Any], values: Any) -> Any:
    """An array, or nested dictionaries and tuples of arrays, with `change` applied to each."""
    if isinstance(values, dict):
        return {key: map_arrays(change, value) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map_arrays(change, value) for value in values)
    return change(values)


class Arrays:
    """The array operations that a collector needs, on numpy. `TensorArrays` has them on torch."""

    device = "cpu"
    # Whether reading a value means waiting for a device.
    deferred = False
    # For the functions that both libraries have.
    xp: Any = np

    def zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, dtype)

    def adopt(self, value: Any, dtype: str | None = None) -> Array:
        """`value`, from any library or device, as one of ours. It may share its memory."""
        return to_numpy(value) if dtype is None else to_numpy(value).astype(dtype, copy=False)

    def copy(self, value: Array) -> Array:
        return value.copy()

    def put(self, target: Array, value: Any) -> None:
        """Copy in `value`, from any library or device."""
        target[:] = to_numpy(value)

    def put_where(self, target: Array, mask: Array, value: Any) -> None:
        np.copyto(target, value, where=mask)

    def maybe(self, mask: Array) -> bool:
        """False only if nothing in `mask` is set. Never waits for a device."""
        return bool(np.count_nonzero(mask))

    def later(self, flag: Array) -> Any:
        """`flag` on the host, to be read once the work queued so far has completed."""
        return flag

    def marker(self) -> Callable[[], Any] | None:
        """What makes an event behind the work queued so far; None where nothing is queued."""
        return None

    def sampler(self, kind: str, seed: np.random.Generator) -> Callable[[tuple[int, ...]], Array]:
        """Draws float32 of a shape: "normal", or "uniform" in [0, 1)."""
        draw = seed.standard_normal if kind == "normal" else seed.random
        return lambda shape: draw(shape, np.float32)


HOST = Arrays()
