"""From the raw columns that a network sees to its features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slipring.configs import ConfigError
from slipring.configs.classes import import_class
from slipring.configs.schema import ObservationConfig
from slipring.data.layout import Column
from slipring.data.observations import Leaves, Remembered, flatten_leaves
from slipring.data.tensors import Tensors
from slipring.policies.images import ConvEncoder, as_image
from slipring.policies.modules import PureModule
from slipring.policies.normalizer import Normalizer


class Encoder:
    """The first stage of a network, from raw observations to `[B, outputs]` features.

    Numbers are normalised, discrete values become one-hot, and images go to a module.
    """

    def __init__(self, name: str, leaves: Sequence[Column], config: ObservationConfig) -> None:
        self._leaves = list(leaves)
        flat = config.encoder in ("flat", "auto")
        self._images = [not flat and leaf.image_axis is not None for leaf in leaves]
        self._numeric = [
            not (image or leaf.classes) for leaf, image in zip(leaves, self._images, strict=True)
        ]
        self._normalizer = Normalizer(
            name=f"{name}_input",
            size=sum(leaf.size * n for leaf, n in zip(leaves, self._numeric, strict=True)),
            enabled=config.normalize_observations is True and any(self._numeric),
        )
        self.module: PureModule | None = None
        zeros = torch.zeros(2, sum(leaf.size for leaf in leaves))
        example = self._prepare(self._normalizer.initial(), zeros)
        self.outputs = sum(part[0].numel() for part in example.values())
        if not flat and (config.encoder != "conv" or any(self._images)):
            kind = ConvEncoder
            if config.encoder != "conv":
                kind = import_class("algo.encoder", config.encoder, nn.Module)
            shapes = {key: tuple(part.shape[1:]) for key, part in example.items()}
            try:
                self.module = PureModule(
                    f"{name}.encoder", partial(kind, shapes), example, reduces=kind is ConvEncoder
                )
            except Exception as error:
                cause = f"{config.encoder}({shapes}) failed: {type(error).__name__}: {error}"
                raise ConfigError("algo.encoder", cause) from error
            self.outputs = self.module.outputs
        self.outputs += config.memory_size if config.memory else 0

    def initial(self, generator: torch.Generator) -> Tensors:
        weights = self.module.initial(generator) if self.module else {}
        return weights | self._normalizer.initial()

    def observe(self, state: Mapping[str, Tensor], x: Any, batches: Tensor) -> Tensors:
        """The normaliser's statistics once it has seen `x`."""
        if not self._normalizer.enabled:
            return {}
        x = x.observations if isinstance(x, Remembered) else x
        return self._normalizer.observe(state, self._numbers(self._split(x)), batches)

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        x: Tensor | Leaves | Remembered,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Raw observations, as `network_input` gives them, to float32 `[B, outputs]`.

        The built-in convolutions multiply in `dtype`.
        """
        if isinstance(x, Remembered):
            return torch.cat([self(weights, x.observations, dtype), x.memory], 1)
        if self.module:
            return self.module(weights, self._prepare(weights, x), dtype)
        if all(self._numeric) and not isinstance(x, Leaves):
            return self._normalizer(weights, x)
        return torch.cat(list(self._prepare(weights, x).values()), dim=1)

    def _split(self, x: Tensor | Leaves) -> Sequence[Tensor]:
        if isinstance(x, Leaves):
            pairs = zip(x.values(), self._images, strict=True)
            return [leaf if image else flatten_leaves([leaf]) for leaf, image in pairs]
        return x.split([leaf.size for leaf in self._leaves], dim=1)

    def _numbers(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([p for p, n in zip(parts, self._numeric, strict=True) if n], dim=1)

    def _prepare(self, weights: Mapping[str, Tensor], x: Tensor | Leaves) -> Tensors:
        parts, prepared, start = self._split(x), {}, 0
        numbers = (
            self._normalizer(weights, self._numbers(parts)) if any(self._numeric) else parts[0]
        )
        for leaf, part, image in zip(self._leaves, parts, self._images, strict=True):
            if image:
                prepared[leaf.name] = as_image(leaf, part)
            elif leaf.classes:
                hits = [
                    part[:, i : i + 1] == torch.arange(low, low + count, device=part.device)
                    for i, (low, count) in enumerate(leaf.classes)
                ]
                prepared[leaf.name] = torch.cat(hits, dim=1).float()
            else:
                prepared[leaf.name] = numbers[:, start : start + leaf.size]
                start += leaf.size
        return prepared
