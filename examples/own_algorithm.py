"""DDPG, as an algorithm of your own.

launch-runtime --config pendulum algo.name=examples.own_algorithm:Ddpg algo.kwargs.noise=0.2
"""

import torch

from slipring.algorithms import (
    Adam,
    Algorithm,
    Network,
    Update,
    follow,
    initial_targets,
    with_targets,
)
from slipring.algorithms.algorithm import discount, row_mean


class Ddpg(Algorithm):
    metrics = ("critic_loss", "actor_loss")

    def __init__(self, config, layout, actions, dtype):
        super().__init__(config, layout, actions, dtype)
        self.act_noise = size = actions.size
        self.actor = Network("actor", config, layout, outputs=size)
        self.critic = Network("critic", config, layout, outputs=1, critic=True, extra_inputs=size)
        self.networks = [self.actor, self.critic]
        self.adam = {network.name: Adam(network.name, config) for network in self.networks}

    def initial_state(self, generator):
        state = self.actor.initial(generator) | self.critic.initial(generator)
        for name, adam in self.adam.items():
            state |= adam.initial(state) | initial_targets(state, name)
        return state | {"step": torch.tensor(0)}

    def act(self, weights, observations, noise):
        action = self.actor(weights, observations).tanh()
        if noise is None:
            return action
        return (action + self.config.kwargs.get("noise", 0.1) * noise).clamp(-1, 1)

    def q(self, weights, observations, action=None):
        if action is None:
            action = self.act(weights, self.actor.select(observations), None)
        return self.critic(weights, self.critic.select(observations), action)[:, 0]

    def update(self, state, batch, noise):
        new = self.advance(state, batch)
        state = state | new
        wanted = batch.reward + discount(state, batch) * self.q(
            with_targets(state), batch.next_state
        )

        def critic_loss(weights):
            errors = self.q(weights, batch.state, batch.action) - wanted
            return row_mean(errors.square(), batch), {"errors": errors.abs()}

        def actor_loss(weights):
            return -row_mean(self.q(weights, batch.state), batch), {}

        critic, critic_value, products = self.adam["critic"].descend(critic_loss, state)
        actor, actor_value, _ = self.adam["actor"].descend(actor_loss, state | critic)
        new |= critic | actor
        metrics = {"critic_loss": critic_value, "actor_loss": actor_value}
        return Update(new | follow(state, new), metrics, products["errors"])
