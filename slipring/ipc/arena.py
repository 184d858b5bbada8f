"""Shared memory, owned by the supervisor and cut into typed arrays."""

import math
import mmap
import os
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from slipring.data.arrays import HOST, Array, Arrays
from slipring.data.layout import round_up
from slipring.ipc.linux import nameless_memory

CACHE_LINE = 64


class SharingError(RuntimeError):
    """Processes do not see the same device memory."""


class Payload(Protocol):
    """An array in memory that processes share."""

    def array(self) -> Array: ...


class Memory(Protocol):
    """Where the payloads of slots live. Their counters are always in an `Arena`."""

    @property
    def arrays(self) -> Arrays: ...
    def reserve(self, shape: tuple[int, ...], dtype: str) -> Payload: ...
    def allocate(self) -> None:
        """Make the reserved payloads usable."""

    def close(self) -> None: ...


class Arena:
    """A block of shared memory, cut into regions.

    Reserve every region first, then use them. A child gets the descriptor and maps it anew.
    """

    arrays = HOST

    def __init__(self) -> None:
        self.descriptor = nameless_memory()
        self.nbytes = 0

    def reserve(self, shape: tuple[int, ...], dtype: str) -> "Region":
        """A zeroed array. Its pages are allocated now, so a shortage is not a later SIGBUS."""
        region = Region(arena=self, offset=self.nbytes, shape=shape, dtype=dtype)
        size = round_up(max(1, math.prod(shape) * np.dtype(dtype).itemsize), CACHE_LINE)
        os.posix_fallocate(self.descriptor.fd, self.nbytes, size)
        self.nbytes += size
        return region

    def allocate(self) -> None:
        """Each region has its pages already."""

    def close(self) -> None:
        """Let go of the descriptor. The memory goes with its last view."""
        self.descriptor.close()
        vars(self).pop("memory", None)

    @cached_property
    def memory(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor.fd, self.nbytes)

    def __getstate__(self) -> dict[str, Any]:
        return {"descriptor": self.descriptor, "nbytes": self.nbytes}


@dataclass(frozen=True, kw_only=True)
class Region:
    """One array's place in an `Arena`."""

    arena: Arena
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def array(self) -> np.ndarray:
        """A view of the shared memory."""
        return np.ndarray(self.shape, self.dtype, self.arena.memory, self.offset)


class Fence:
    """A full memory barrier for the one thread that owns it.

    Python promises no order between a payload and the counter that announces it, and aarch64
    does reorder them. A release followed by an acquire orders both ways, on x86-64 and aarch64.
    The lock is private, so a killed process holds up nobody.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def __call__(self) -> None:
        self._lock.release()
        self._lock.acquire()
