"""An ordinary torch module as a pure function of named tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from slipring.data.tensors import Tensors
from slipring.policies.batch_norm import FIXED, new_statistics


class PureModule:
    """A torch module with `Mlp`'s interface. By default it runs in eval mode."""

    def __init__(
        self,
        name: str,
        build: Callable[[], nn.Module],
        example: Any,
        copies: int | None = None,
        *,
        reduces: bool = False,
    ) -> None:
        """`example` is an input of two rows.

        Its weights are float32, unless it `reduces`: it then gets them in the type of a call.
        """
        self._reduces = reduces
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
        reduced = dtype if self._reduces else None
        outputs = [self._call(weights, x, prefix, reduced) for prefix in self._prefixes]
        return torch.stack(outputs) if self._stacked else outputs[0]

    trunk = __call__

    def output(self, weights: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
        return hidden

    def constrain(self, weights: Tensors) -> Tensors:
        return weights

    def _call(
        self, weights: Mapping[str, Tensor], x: Any, prefix: str, dtype: torch.dtype | None
    ) -> Tensor:
        own = {
            k: weights[f"{mark}{prefix}.{k}"].to(dtype or t) for k, (mark, t) in self._kinds.items()
        }
        if (statistics := new_statistics()) is None:
            return torch.func.functional_call(self._module, own, (x,))
        # The module writes to its buffers, so it gets copies.
        buffers = {key: own[key].clone() for key, _ in self._module.named_buffers()}
        try:
            output = torch.func.functional_call(self._module.train(), own | buffers, (x,))
        finally:
            self._module.eval()
        statistics |= {f"{FIXED}{prefix}.{key}": value.float() for key, value in buffers.items()}
        return output


def _tensors_of(module: nn.Module) -> Tensors:
    return dict(module.named_parameters()) | dict(module.named_buffers())
