"""An encoder and a head, as the `algo` section describes them."""

from collections.abc import Mapping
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
from slipring.policies.encoder import Encoder
from slipring.policies.mlp import Mlp
from slipring.policies.modules import FIXED, PureModule, training_mode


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
        if config.network == "mlp":
            self.head = Mlp(
                name=name,
                sizes=(inputs, *hidden, outputs),
                copies=copies,
                activation=config.activation,
                layer_norm=config.layer_norm,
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
        features = self.encode(weights, seen, dtype)
        return self.head(weights, torch.cat([features, *extra], 1) if extra else features, dtype)

    def training_pass(
        self,
        weights: Mapping[str, Tensor],
        seen: Tensor,
        *extra: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, Tensors]:
        """A pass with its torch modules in training mode, as batch norm needs.

        Returns the outputs, and the modules' new running statistics for the update to return.
        """
        with training_mode() as statistics:
            outputs = self(weights, seen, *extra, dtype=dtype)
        means = average(list(statistics.values())) if statistics else []
        return outputs, dict(zip(statistics, means, strict=True))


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
