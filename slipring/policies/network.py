"""An encoder and a head, as the `algo` section describes them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slipring.configs import ConfigError
from slipring.configs.classes import import_class
from slipring.configs.schema import NetworkConfig
from slipring.data.layout import ObservationLayout
from slipring.data.observations import Leaves, Remembered, network_input
from slipring.data.tensors import Tensors
from slipring.policies.averaging import average
from slipring.policies.batch_norm import FIXED, training_mode
from slipring.policies.encoder import Encoder
from slipring.policies.mlp import Mlp
from slipring.policies.modules import PureModule
from slipring.policies.residual import ResidualNet, block_sizes


class Network:
    """An encoder and a head, as pure functions of named weights.

    Holds no tensors. Those that it trains have names that start with `{name}.`.
    """

    def __init__(
        self,
        name: str,
        config: NetworkConfig,
        layout: ObservationLayout,
        *,
        outputs: int,
        critic: bool = False,
        extra_inputs: int = 0,
        copies: int | None = None,
    ) -> None:
        """It sees the actor's groups or the `critic`'s. Its `copies` share the encoder."""
        self.name = name
        selection = layout.critic if critic else layout.actor
        self._columns = layout.columns(selection)
        self._leaves = [layout.leaves[index] for index in selection]
        self.encode = Encoder(name, self._leaves, config)
        inputs = self.encode.outputs + extra_inputs
        hidden = (config.critic_hidden_sizes if critic else None) or config.hidden_sizes
        self.head: Mlp | PureModule
        self.batch_norm = config.batch_norm
        _check(config, hidden)
        if config.network in ("mlp", "residual"):
            plain = config.network == "mlp"
            self.head = (Mlp if plain else ResidualNet)(
                name=name,
                sizes=(inputs, *(hidden if plain else block_sizes(hidden)), outputs),
                copies=copies,
                activation=config.activation,
                layer_norm=config.layer_norm,
                batch_norm=config.batch_norm,
                unit_norm=config.unit_norm,
            )
        else:
            self.head = _own_head(name, config.network, (inputs, outputs, hidden), copies)
        parts: list[Mlp | PureModule] = [self.head, *filter(None, [self.encode.module])]
        self.size = sum(part.size for part in parts)
        self.work = sum(part.work for part in parts)
        self.units = sum(part.units for part in parts)

    def initial(self, generator: torch.Generator) -> Tensors:
        return self.head.initial(generator) | self.encode.initial(generator)

    def own(self, state: Mapping[str, Tensor]) -> Tensors:
        """Every tensor of `state` that the network reads."""
        prefixes = (f"{self.name}.", f"{self.name}_input.", f"{FIXED}{self.name}.")
        return {name: tensor for name, tensor in state.items() if name.startswith(prefixes)}

    def learned(self, state: Mapping[str, Tensor]) -> Tensors:
        """Those of them that its optimiser's step changes: all but the normaliser's."""
        return {k: v for k, v in self.own(state).items() if not k.startswith(f"{self.name}_input.")}

    def select(self, observations: Tensor | Leaves | Remembered) -> Any:
        """The part of a batch's observations that this network sees."""
        if isinstance(observations, Remembered):
            return observations._replace(observations=self.select(observations.observations))
        if isinstance(observations, Leaves):
            return network_input(self._leaves, [observations[leaf.name] for leaf in self._leaves])
        return torch.cat([observations[:, part] for part in self._columns], dim=1)

    def observe(self, state: Mapping[str, Tensor], observations: Tensor, step: Tensor) -> Tensors:
        """What changes in its normaliser when update number `step` has these observations."""
        return self.encode.observe(state, self.select(observations), step)

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        seen: Tensor,
        *extra: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """From the observations that it sees to `[B, outputs]`, or `[copies, B, outputs]`."""
        return self.head(weights, self.inputs(weights, seen, *extra, dtype=dtype), dtype)

    def inputs(
        self, weights: Mapping[str, Tensor], seen: Tensor, *extra: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """What its head takes: the encoder's features, and then `extra`."""
        features = self.encode(weights, seen, dtype)
        return torch.cat([features, *extra], 1) if extra else features

    def training_pass(
        self,
        weights: Mapping[str, Tensor],
        seen: Tensor,
        *extra: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, Tensors]:
        """A pass in training mode, in which batch norm uses the batch's own statistics.

        Returns the outputs, and the new running statistics for the update to return.
        """
        with training_mode() as statistics:
            outputs = self(weights, seen, *extra, dtype=dtype)
        return outputs, averaged(statistics)

    def trained(
        self, weights: Mapping[str, Tensor], every: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensors]:
        """The pass for a loss on a batch's observations: `training_pass` with `algo.batch_norm`."""
        if self.batch_norm:
            return self.training_pass(weights, self.select(every), dtype=dtype)
        return self(weights, self.select(every), dtype=dtype), {}

    def joint_pass(
        self, weights: Mapping[str, Tensor], parts: Sequence[Tensor], dtype: torch.dtype
    ) -> tuple[Sequence[Tensor], Tensors]:
        """The head's trunk on equal `parts` of `inputs` as one batch, in training mode.

        Returns each part's result, for `head.output`, and the new running statistics.
        """
        with training_mode() as statistics:
            hidden = self.head.trunk(weights, torch.cat(list(parts)), dtype)
        return hidden.chunk(len(parts), -2), statistics


def averaged(statistics: Tensors) -> Tensors:
    """Running statistics as their means over the learners."""
    means = average(list(statistics.values())) if statistics else []
    return dict(zip(statistics, means, strict=True))


def _check(config: NetworkConfig, hidden: tuple[int, ...]) -> None:
    if config.batch_norm and config.layer_norm:
        raise ConfigError("algo.layer_norm", "algo.batch_norm is true too; choose one")
    if config.network == "residual" and not config.batch_norm:
        raise ConfigError("algo.network", "residual needs algo.batch_norm, in SAC or TD3")
    if config.network == "residual" and len(set(hidden)) > 1:
        cause = f"residual takes one equal width for each block, not {list(hidden)}"
        raise ConfigError("algo.network", cause)
    if config.unit_norm and config.network not in ("mlp", "residual"):
        raise ConfigError("algo.unit_norm", "cannot rescale a module of your own")


def _own_head(
    name: str, path: str, arguments: tuple[int, int, tuple[int, ...]], copies: int | None
) -> PureModule:
    kind, (inputs, outputs, _) = import_class("algo.network", path, nn.Module), arguments
    try:
        head = PureModule(name, partial(kind, *arguments), torch.zeros(2, inputs), copies)
    except Exception as error:
        cause = f"{path}{arguments} failed: {type(error).__name__}: {error}"
        raise ConfigError("algo.network", cause) from error
    if head.outputs != outputs:
        raise ConfigError("algo.network", f"asked for {outputs} outputs, it gave {head.outputs}")
    return head
