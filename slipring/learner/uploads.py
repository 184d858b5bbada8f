"""How a learner on a GPU reads the shared rings."""

from collections.abc import Callable

import torch
from torch import Tensor

from slipring.data.arrays import Array


class SlotUploader:
    """The copier of ingress slots.

    Brings a slot's rows to the learner's device, on a side stream where there is one. They land
    beside the replay, and go into it in order with the updates: written straight in, they could
    tear a sample.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.startswith("cuda") else None

    def take(self, rows: Array, add: Callable[[Tensor], None], release: Callable[[], None]) -> None:
        """`release` is called on the stream of the last work that reads `rows`."""
        if self._stream is None:
            add(torch.as_tensor(rows))
            release()
            return
        with torch.cuda.stream(self._stream):
            landed = torch.as_tensor(rows).to(self._device, non_blocking=True, copy=True)
            release()
        updates = torch.cuda.current_stream(self._device)
        updates.wait_stream(self._stream)
        landed.record_stream(updates)
        add(landed)
