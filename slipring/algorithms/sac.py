"""Soft actor-critic, with twin critics and a learned temperature."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import Algorithm, Batch, Update, UpdateFunction, row_mean
from slipring.algorithms.constraint import Constraint
from slipring.algorithms.critics import TwinCritic
from slipring.algorithms.targets import follow
from slipring.data.tensors import Tensors
from slipring.policies.network import Network

LOG_STD_RANGE = (-20.0, 2.0)
FLASH_LOG_STD_RANGE = (-10.0, 2.0)
# FlashSAC aims at the entropy of a Gaussian with this standard deviation.
FLASH_TARGET_STD = 0.15


class Sac(Algorithm):
    """Soft actor-critic, for a Box action space."""

    metrics: tuple[str, ...] = ("critic_loss", "actor_loss", "temperature", "entropy", "q")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.use_memory()
        self.use_reward_normalizer()
        config, size = self.config, self.actions.size
        self.act_noise, self.update_noise = size, 2 * size
        self.actor = Network("actor", config, self.layout, outputs=2 * size)
        self.critic = TwinCritic("critic", self)
        self.networks = [self.actor, self.critic.network]
        self.actor_adam = Adam("actor", config, constrain=self.actor.head.constrain)
        self.temperature_adam = Adam("log_temperature", config, decay=False)
        self.constraint = None if config.cost_budget is None else Constraint(self)
        if self.constraint:
            self.fields += ("cost",)
            self.metrics += self.constraint.metrics
            self.networks.append(self.constraint.critic.network)

    def initial_state(self, generator: torch.Generator) -> Tensors:
        state = self.critic.initial(generator) | self.actor.initial(generator)
        state["log_temperature"] = torch.tensor(math.log(self.config.initial_temperature))
        state |= self.actor_adam.initial(state) | self.temperature_adam.initial(state)
        if self.constraint:
            state |= self.constraint.initial(generator)
        return state | self.counters()

    def hyperparameters(self) -> dict[str, float]:
        entropy = self.config.target_entropy
        return {
            **super().hyperparameters(),
            "target_entropy": self._default_entropy() if isinstance(entropy, str) else entropy,
            **(self.constraint.hyperparameters() if self.constraint else {}),
        }

    def _default_entropy(self) -> float:
        return -float(self.actions.size)

    def act(
        self, weights: Mapping[str, Tensor], observations: Tensor, noise: Tensor | None
    ) -> Tensor:
        mean, log_std = self._gaussian(self.actor(weights, observations))
        return (mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)).tanh()

    @property
    def cycle(self) -> tuple[UpdateFunction, ...]:
        return self.delayed(self.update_critic, auto=1)

    def update_critic(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        batch = self.recall(state, batch)
        new = self.advance(state, batch)
        state, temperature = state | new, state["log_temperature"].exp()
        outputs = self.actor(state, self.actor.select(batch.next_state), dtype=self.dtype)
        action, log_prob = self._sample(outputs, noise.chunk(2, dim=1)[1])
        reward = self.constraint.priced(state, batch) if self.constraint else batch.reward
        changed, metrics, errors = self.critic.fit(
            state, batch, self.scaled(state, reward), action, -temperature * log_prob
        )
        if self.constraint:
            costs = self.constraint.update(state, batch, action)
            changed, metrics = changed | costs.changed, metrics | costs.metrics
        new |= changed | follow(state, changed)
        return Update(new, metrics | {"temperature": temperature}, errors)

    def update(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        batch = self.recall(state, batch)
        new, metrics, errors = self.update_critic(state, batch, noise)
        # The critic from before its step, so that the two steps can run on two cores.
        state = state | new | self.critic.network.learned(state)

        def loss(weights: Tensors) -> tuple[Tensor, Tensors]:
            outputs, statistics = self.actor.trained(weights, batch.state, self.dtype)
            action, log_prob = self._sample(outputs, noise.chunk(2, dim=1)[0])
            q = self.critic.pessimistic(self.critic.values(state, batch.state, action))
            value = row_mean(metrics["temperature"] * log_prob - q, batch)
            return value, {"entropy": -log_prob.mean()} | statistics

        actor, value, aux = self.actor_adam.descend(loss, state)
        surplus = aux["entropy"] - state["target_entropy"]
        new |= actor | self.temperature_adam.step({"log_temperature": surplus}, state)
        return Update(new, metrics | aux | {"actor_loss": value}, errors)

    def _sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action `[B, d]` and its log-probability `[B]`."""
        mean, log_std = self._gaussian(outputs)
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh(raw) ** 2), in a form that stays finite where tanh saturates.
        squash = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return raw.tanh(), (gaussian - squash).sum(1)

    def _gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)


class FlashSac(Sac):
    """FlashSAC: SAC with a squashed log standard deviation. The rest is its keys' defaults."""

    def _default_entropy(self) -> float:
        return self.actions.size * math.log(math.sqrt(math.tau * math.e) * FLASH_TARGET_STD)

    def _gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        (mean, raw), (low, high) = outputs.chunk(2, dim=1), FLASH_LOG_STD_RANGE
        return mean, low + (high - low) / 2 * (1 + raw.tanh())
