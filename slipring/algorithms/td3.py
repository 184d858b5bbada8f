"""Twin delayed deep deterministic policy gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import (
    Algorithm,
    Batch,
    Update,
    UpdateFunction,
    as_uniform,
    row_mean,
)
from slipring.algorithms.critics import TwinCritic
from slipring.algorithms.targets import follow, initial_targets, with_targets
from slipring.data.tensors import Tensors
from slipring.policies.network import Network


class Td3(Algorithm):
    """Twin delayed DDPG, for a Box action space."""

    metrics: tuple[str, ...] = ("critic_loss", "actor_loss", "q")
    # Each episode's own scale of exploration.
    episode_noise = 1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.use_memory()
        self.use_reward_normalizer()
        self.act_noise = self.update_noise = self.actions.size
        self.actor = Network("actor", self.config, self.layout, outputs=self.actions.size)
        self.critic = TwinCritic("critic", self)
        self.networks = [self.actor, self.critic.network]
        self.actor_adam = Adam("actor", self.config, constrain=self.actor.head.constrain)

    def initial_state(self, generator: torch.Generator) -> Tensors:
        state = self.critic.initial(generator) | self.actor.initial(generator)
        state |= self.actor_adam.initial(state) | initial_targets(state, "actor")
        return state | self.counters()

    def act(
        self, weights: Mapping[str, Tensor], observations: Tensor, noise: Tensor | None
    ) -> Tensor:
        action = self.actor(weights, observations).tanh()
        if noise is None:
            return action
        low, high = self.config.exploration_noise
        scale = low + (high - low) * as_uniform(noise[:, -1:])
        return torch.addcmul(action, scale, noise[:, :-1]).clamp(-1, 1)

    @property
    def cycle(self) -> tuple[UpdateFunction, ...]:
        return self.delayed(self.update_critic, auto=2)

    def update_critic(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        batch = self.recall(state, batch)
        new = self.advance(state, batch)
        state, clip = state | new, self.config.target_noise_clip
        smoothing = (self.config.target_noise * noise).clamp(-clip, clip)
        outputs, _ = self.actor.trained(with_targets(state), batch.next_state, self.dtype)
        action, reward = (outputs.tanh() + smoothing).clamp(-1, 1), self.scaled(state, batch.reward)
        changed, metrics, errors = self.critic.fit(state, batch, reward, action)
        return Update(new | changed, metrics, errors)

    def update(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        batch = self.recall(state, batch)
        new, metrics, errors = self.update_critic(state, batch, noise)
        # The critic from before its step, so that the two steps can run on two cores.
        critic = self.critic.network.learned(state)
        state = state | new | critic

        def loss(weights: Tensors) -> tuple[Tensor, Tensors]:
            outputs, statistics = self.actor.trained(weights, batch.state, self.dtype)
            q = self.critic.first_value(state, batch.state, outputs.tanh())
            return -row_mean(q, batch), statistics

        actor, value, _ = self.actor_adam.descend(loss, state)
        new |= actor | follow(state, critic | actor)
        return Update(new, metrics | {"actor_loss": value}, errors)
