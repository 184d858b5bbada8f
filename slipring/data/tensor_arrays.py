"""`Arrays` on a torch device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slipring.data.arrays import Array, Arrays


class TensorArrays(Arrays):
    """The array operations that a collector needs, on one torch device."""

    deferred = True
    xp = torch

    def __init__(self, device: str) -> None:
        self.device = device

    def zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def adopt(self, value: Any, dtype: str | None = None) -> Array:
        wanted = None if dtype is None else getattr(torch, dtype)
        return torch.as_tensor(value, dtype=wanted, device=self.device).detach()

    def copy(self, value: Array) -> Array:
        return value.clone()

    def put(self, target: Array, value: Any) -> None:
        target.copy_(torch.as_tensor(value))

    def put_where(self, target: Array, mask: Array, value: Any) -> None:
        if torch.is_tensor(value):
            torch.where(mask, value, target, out=target)
        else:
            target.masked_fill_(mask, value)

    def maybe(self, mask: Array) -> bool:
        return True

    def later(self, flag: Array) -> Any:
        # The result is pinned, so the copy is queued like any kernel.
        return flag.to("cpu", non_blocking=True)

    def marker(self) -> Callable[[], Any] | None:
        if not self.device.startswith("cuda"):
            return None
        return lambda: torch.cuda.current_stream(self.device).record_event()

    def sampler(self, kind: str, seed: np.random.Generator) -> Callable[[tuple[int, ...]], Array]:
        generator = torch.Generator(self.device).manual_seed(int(seed.integers(2**63)))
        draw = torch.randn if kind == "normal" else torch.rand
        return lambda shape: draw(shape, generator=generator, device=self.device)
