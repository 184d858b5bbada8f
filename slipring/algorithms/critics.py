"""Twin action-value critics, of single values or of distributions over fixed ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import Algorithm, Batch, Update, discount, row_mean
from slipring.algorithms.recurrence import training_memory
from slipring.algorithms.targets import initial_targets, with_targets
from slipring.configs import ConfigError
from slipring.data.tensors import Tensors
from slipring.policies.network import Network, averaged


class TwinCritic:
    """Twin Q networks with their optimiser, and their targets if they have any.

    Their pessimistic estimate is the smaller value, or for a cost the larger.
    """

    def __init__(self, name: str, owner: Algorithm, *, cost: bool = False) -> None:
        config = owner.config
        self._dtype, self._cost, self._has_targets = owner.dtype, cost, config.target_critics
        self._scale = 1.0 if cost else config.reward_scale
        self._atoms, self._range = None if cost else config.atoms, config.value_range
        if self._atoms and self._range[0] == self._range[1]:
            raise ConfigError("algo.value_range", "expected [low, high], with low below high")
        self.network = Network(
            name,
            config,
            owner.layout,
            outputs=self._atoms or 1,
            critic=True,
            extra_inputs=owner.actions.size,
            copies=2,
        )
        # The reward's critic trains the memory, which the other networks only read.
        self._recurrent = None if cost else owner.recurrent
        also = [self._recurrent.name] if self._recurrent else []
        constrain = self.network.head.constrain
        self._adam = Adam(name, config, also=also, rate="critic_learning_rate", constrain=constrain)

    def initial(self, generator: torch.Generator) -> Tensors:
        weights = self.network.initial(generator)
        weights |= self._recurrent.initial(generator) if self._recurrent else {}
        targets = initial_targets(weights, self.network.name) if self._has_targets else {}
        return weights | self._adam.initial(weights) | targets

    def values(self, weights: Mapping[str, Tensor], observations: Tensor, action: Tensor) -> Tensor:
        """Both twins' values, `[2, B]`, from the columns of every leaf."""
        return self._expect(self._outputs(weights, observations, action))

    def first_value(self, weights: Tensors, observations: Tensor, action: Tensor) -> Tensor:
        """The first twin's values, `[B]`, without the work of the second."""
        return self.values(self.network.head.first_copy(weights), observations, action)[0]

    def pessimistic(self, twins: Tensor) -> Tensor:
        return (torch.maximum if self._cost else torch.minimum)(*twins.unbind())

    def fit(
        self,
        state: Tensors,
        batch: Batch,
        reward: Tensor,
        next_action: Tensor,
        bonus: Tensor | float = 0.0,
    ) -> Update:
        """One step towards `reward` and the targets' discounted value plus `bonus`."""
        reward, factor = reward * self._scale, discount(state, batch)
        slow = with_targets(state)

        def loss(weights: Tensors) -> tuple[Tensor, Tensors]:
            outputs, next_outputs, statistics = self._passes(weights, slow, batch, next_action)
            q, twins = self._expect(outputs), self._expect(next_outputs)
            td_target = reward + factor * (self.pessimistic(twins) + bonus)
            if self._atoms:
                lower = torch.where(
                    (twins[0] <= twins[1])[:, None], next_outputs[0], next_outputs[1]
                )
                moved = (reward + factor * bonus)[:, None] + factor[:, None] * self._support(lower)
                probs = self._project(moved, lower.softmax(-1))
                losses = -(probs * outputs.log_softmax(-1)).sum(-1)
            else:
                losses = 0.5 * (q - td_target).square()
            aux = {"q": q.mean(), "errors": (q - td_target).abs().mean(0)}
            return row_mean(losses, batch).sum(), aux | statistics

        changed, value, aux = self._adam.descend(loss, state)
        return Update(changed, {"critic_loss": value, "q": aux["q"]}, aux["errors"])

    def _passes(
        self, weights: Tensors, slow: Tensors, batch: Batch, next_action: Tensor
    ) -> tuple[Tensor, Tensor, Tensors]:
        """The outputs for the batch's actions and for the next ones, and any new statistics.

        Under batch norm both go through a network as one batch. The next actions are the current
        policy's, and would otherwise be normalised by statistics that they had no part in.
        """
        network, dtype = self.network, self._dtype
        seen = training_memory(weights, batch.state) if self._recurrent else batch.state
        if not network.batch_norm:
            next_outputs = self._outputs(slow, batch.next_state, next_action)
            return self._outputs(weights, seen, batch.action), next_outputs, {}

        def inputs(weights: Tensors, every: Tensor, action: Tensor) -> Tensor:
            return network.inputs(weights, network.select(every), action, dtype=dtype)

        later = inputs(slow, batch.next_state, next_action)
        parts = inputs(weights, seen, batch.action), later
        (hidden, next_hidden), statistics = network.joint_pass(weights, parts, dtype)
        if self._has_targets:
            (_, next_hidden), _ = network.joint_pass(slow, [p.detach() for p in parts], dtype)
        next_outputs = network.head.output(slow, next_hidden.detach())
        return network.head.output(weights, hidden), next_outputs, averaged(statistics)

    def _outputs(self, weights: Mapping[str, Tensor], seen: Tensor, action: Tensor) -> Tensor:
        return self.network(weights, self.network.select(seen), action, dtype=self._dtype)

    def _support(self, like: Tensor) -> Tensor:
        low, high = self._range
        return torch.linspace(low, high, like.shape[-1], device=like.device)

    def _expect(self, outputs: Tensor) -> Tensor:
        if not self._atoms:
            return outputs.squeeze(-1)
        return (outputs.softmax(-1) * self._support(outputs)).sum(-1)

    def _project(self, values: Tensor, probs: Tensor) -> Tensor:
        """Share each value's chance between the two atoms that it lies between."""
        (low, high), last = self._range, probs.shape[1] - 1
        place = ((values - low) * (last / (high - low))).clamp(0, last)
        # A NaN must not become an index: on a GPU that ends the process.
        below = place.long().clamp(0, last - 1)
        upper = probs * (place - below)
        spread = torch.zeros_like(probs).scatter_add(1, below, probs - upper)
        return spread.scatter_add(1, below + 1, upper)
