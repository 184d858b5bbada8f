"""Slot payloads in a device's memory, shared between processes.

The supervisor allocates all of it and outlives its users, as CUDA's sharing requires. Tensors and
events reach a child through `torch.multiprocessing`, as it is spawned.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from slipring.data.arrays import Arrays, arrays_on
from slipring.ipc.arena import Event, SharingError

_PATTERN_SIZE = 1024


@dataclass(frozen=True)
class _Payload:
    tensor: torch.Tensor

    def array(self) -> torch.Tensor:
        return self.tensor


class DeviceMemory:
    def __init__(self, device: str) -> None:
        self._device = device
        self._pattern = self.reserve((_PATTERN_SIZE,), "int64").tensor
        self._pattern.copy_(torch.arange(_PATTERN_SIZE))
        self._written = self.event()

    @cached_property
    def arrays(self) -> Arrays:
        """Each process asks for these first, so this is where it proves that sharing works."""
        if self._written:
            torch.cuda.set_device(self._device)
            self._written.wait()
        if not torch.equal(self._pattern.cpu(), torch.arange(_PATTERN_SIZE)):
            raise SharingError(
                f"memory on {self._device} cannot be shared between processes here, as happens "
                "under WSL2 and with expandable_segments in PYTORCH_ALLOC_CONF. Set "
                "training.collector_tensor_device=cpu and training.allow_cpu_carrier=true"
            )
        return arrays_on(self._device)

    def reserve(self, shape: tuple[int, ...], dtype: str) -> _Payload:
        return _Payload(torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device))

    def event(self) -> Event | None:
        if not self._device.startswith("cuda"):
            return None
        event = torch.cuda.Event(interprocess=True)
        # Recording ties it to the device. Waiting leaves no zeroing queued when a child starts.
        event.record(torch.cuda.current_stream(self._device))
        event.synchronize()
        return event

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrays"}
