"""Slot payloads in a GPU's memory, shared between processes.

The supervisor allocates one block and outlives its users, as CUDA's sharing requires. A worker maps
it when it first uses a payload, so a process that uses none stays off the GPU.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from slipring.data.arrays import Arrays
from slipring.data.devices import arrays_on
from slipring.data.layout import round_up
from slipring.ipc.arena import SharingError
from slipring.ipc.cuda_driver import DeviceBlock, DriverError

# What CUDA's own allocations are aligned to.
_ALIGNMENT = 256
# The block begins with the numbers below this, by which a worker knows that it sees the block.
_PATTERN = 256


class DeviceMemory:
    """A block of GPU memory that processes share, cut into payloads.

    Reserve every payload, `allocate`, and then use them. They start as zeros.
    """

    def __init__(self, device: str) -> None:
        self._device, self._nbytes = device, _PATTERN
        self._handle: bytes | None = None

    @property
    def arrays(self) -> Arrays:
        return arrays_on(self._device)

    def reserve(self, shape: tuple[int, ...], dtype: str) -> "_Payload":
        kind, start = getattr(torch, dtype), self._nbytes
        stop = start + math.prod(shape) * kind.itemsize
        self._nbytes = round_up(stop, _ALIGNMENT)
        return _Payload(self, slice(start, stop), shape, kind)

    def allocate(self) -> None:
        self._handle = self._mapping.handle
        self.block = torch.as_tensor(self._mapping).zero_()
        # A copy from the host returns when it is complete, and so are the zeros.
        self.block[:_PATTERN] = torch.arange(_PATTERN, dtype=torch.uint8)

    @cached_property
    def _mapping(self) -> DeviceBlock:
        try:
            return DeviceBlock(self._device, self._nbytes, self._handle)
        except DriverError as error:
            raise self._refusal(str(error)) from None

    @cached_property
    def block(self) -> Tensor:
        """The whole block, as this process maps it."""
        torch.cuda.set_device(self._device)
        mapped = torch.as_tensor(self._mapping)
        if mapped[:_PATTERN].tolist() != list(range(_PATTERN)):
            raise self._refusal("a worker reads other values than were written, as under WSL2")
        return mapped

    def _refusal(self, cause: str) -> SharingError:
        return SharingError(
            f"memory on {self._device} cannot be shared between processes here: {cause}. Set "
            "training.collector_tensor_device=cpu and training.allow_cpu_carrier=true"
        )

    def close(self) -> None:
        """For the supervisor, once its workers have ended."""
        self._mapping.free()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_device", "_nbytes", "_handle")}


@dataclass(frozen=True)
class _Payload:
    memory: DeviceMemory
    span: slice
    shape: tuple[int, ...]
    dtype: torch.dtype

    def array(self) -> Tensor:
        return self.memory.block[self.span].view(self.dtype).view(self.shape)
