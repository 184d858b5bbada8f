"""An ordinary torch module as a pure function of named tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from slipring.data.tensors import Tensors

# Starts the names of tensors that belong to a network and are not trained.
FIXED = "fixed."


class PureModule:
    """Has `Mlp`'s interface. The module runs in eval mode and in float32."""

    def __init__(
        self, name: str, build: Callable[[], nn.Module], example: Any, copies: int | None = None
    ) -> None:
        """`example` is an input of two rows."""
        self._build, self._stacked = build, copies is not None
        self._prefixes = [name] if copies is None else [f"{name}.{i}" for i in range(copies)]
        with torch.random.fork_rng(devices=[]):
            self._module = build().eval()
        trained = {key for key, value in self._module.named_parameters() if value.requires_grad}
        self._kinds = {
            key: ("" if key in trained else FIXED, value.dtype)
            for key, value in _tensors_of(self._module).items()
        }
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            output = self._module(example)
        if not torch.is_tensor(output) or output.ndim != 2 or len(output) != 2:
            raise ValueError("its forward must return one tensor of [batch, size]")
        self.outputs: int = output.shape[1]
        self.size = len(self._prefixes) * sum(w.numel() for w in self._module.parameters())
        self.work: int = len(self._prefixes) * counter.get_total_flops() // 4
        # A guess: what a module computes on its way is not known.
        self.units = self.work // 64

    def initial(self, generator: torch.Generator) -> Tensors:
        weights = {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
            for prefix in self._prefixes:
                for key, value in _tensors_of(self._build()).items():
                    name = f"{self._kinds[key][0]}{prefix}.{key}"
                    weights[name] = value.detach().float().contiguous()
        return weights

    def first_copy(self, weights: Tensors) -> Tensors:
        """Each copy is a call of its own, so the compiler drops those that are not used."""
        return weights

    def __call__(
        self, weights: Mapping[str, Tensor], x: Any, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        outputs = [
            torch.func.functional_call(
                self._module,
                {k: weights[f"{mark}{prefix}.{k}"].to(t) for k, (mark, t) in self._kinds.items()},
                (x,),
            )
            for prefix in self._prefixes
        ]
        return torch.stack(outputs) if self._stacked else outputs[0]


def _tensors_of(module: nn.Module) -> Tensors:
    return dict(module.named_parameters()) | dict(module.named_buffers())
