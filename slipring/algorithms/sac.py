"""Soft actor-critic, with twin critics and a learned temperature."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import softplus

from slipring.algorithms.adam import Adam
from slipring.configs.schema import AlgoConfig
from slipring.data.layout import ObservationLayout
from slipring.data.transitions import TransitionBatch
from slipring.policies.networks import Mlp, Tensors
from slipring.policies.normalizer import Normalizer

LOG_STD_RANGE = (-20.0, 2.0)

_ACTOR, _CRITIC, _TEMPERATURE = Adam("actor"), Adam("critic"), Adam("log_temperature")


class Sac:
    fields: tuple[str, ...] = (
        "state",
        "next_state",
        "action",
        "reward",
        "done",
        "truncated",
        "time_diff",
    )
    metrics: tuple[str, ...] = ("critic_loss", "actor_loss", "temperature", "entropy", "q")

    def __init__(
        self, config: AlgoConfig, layout: ObservationLayout, action_size: int, dtype: torch.dtype
    ) -> None:
        self.config, self.action_size = config, action_size
        self.act_noise, self.update_noise = action_size, 2 * action_size
        self.actor_columns = layout.columns(layout.actor)
        self.critic_columns = layout.columns(layout.critic)
        seen, privileged = layout.width(layout.actor), layout.width(layout.critic)
        enabled, hidden = config.normalize_observations, config.hidden_sizes
        self.actor_input = Normalizer(name="actor_input", size=seen, enabled=enabled)
        self.critic_input = Normalizer(name="critic_input", size=privileged, enabled=enabled)
        self.actor = Mlp(name="actor", sizes=(seen, *hidden, 2 * action_size), dtype=dtype)
        # Acting is always in float32, so a loaded policy does just what collectors saw it do.
        self.acting = dataclasses.replace(self.actor, dtype=torch.float32)
        sizes = (privileged + action_size, *hidden, 1)
        self.critic = Mlp(name="critic", sizes=sizes, copies=2, dtype=dtype)
        self.target = Mlp(name="target.critic", sizes=sizes, copies=2, dtype=dtype)

    def initial_state(self, generator: torch.Generator) -> Tensors:
        critic = self.critic.initial(generator)
        temperature = {"log_temperature": torch.tensor(math.log(self.config.initial_temperature))}
        trained = self.actor.initial(generator) | critic | temperature
        return {
            **trained,
            **_ACTOR.initial(trained),
            **_CRITIC.initial(trained),
            **_TEMPERATURE.initial(trained),
            **{f"target.{name}": weight.clone() for name, weight in critic.items()},
            **self.actor_input.initial(),
            **self.critic_input.initial(),
            "step": torch.tensor(0),
        }

    def memory(self, batch_size: int) -> int:
        # Each weight has a gradient, two moments, a new value and perhaps a target.
        return sum(
            4 * (6 * network.size + 4 * batch_size * network.units)
            for network in (self.actor, self.critic)
        )

    def work(self, batch_size: int) -> int:
        # A pass over the weights for each product: four through the actor, six the critics.
        return batch_size * (4 * self.actor.size + 6 * self.critic.size)

    def hyperparameters(self) -> dict[str, float]:
        entropy = self.config.target_entropy
        return {
            "learning_rate": self.config.learning_rate,
            "gamma": self.config.gamma,
            "tau": self.config.tau,
            "target_entropy": -float(self.action_size) if isinstance(entropy, str) else entropy,
        }

    def policy_weights(self, state: Mapping[str, Tensor]) -> Tensors:
        return {k: v for k, v in state.items() if k.startswith(("actor.", "actor_input."))}

    def act(
        self, weights: Mapping[str, Tensor], observations: Tensor, noise: Tensor | None
    ) -> Tensor:
        mean, log_std = _gaussian(self.acting(weights, self.actor_input(weights, observations)))
        return (mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)).tanh()

    def update(
        self, state: Tensors, batch: TransitionBatch, noise: Tensor
    ) -> tuple[Tensors, Tensors]:
        assert isinstance(batch.state, Tensor) and isinstance(batch.next_state, Tensor)
        assert batch.time_diff is not None
        step, rate = state["step"] + 1, state["learning_rate"]
        noise_now, noise_next = noise.chunk(2, dim=1)
        temperature = state["log_temperature"].exp()

        new = {"step": step}
        new |= self.actor_input.observe(state, _take(batch.state, self.actor_columns), step)
        new |= self.critic_input.observe(state, _take(batch.state, self.critic_columns), step)
        seen, privileged = self._inputs(state | new, batch.state)
        next_seen, next_privileged = self._inputs(state | new, batch.next_state)

        next_action, next_log_prob = self._sample(state, next_seen, noise_next)
        next_q = _smaller(_q(self.target, state, next_privileged, next_action))
        future = state["gamma"] ** batch.time_diff * (next_q - temperature * next_log_prob)
        wanted = batch.reward + torch.where(batch.done, 0.0, future)

        def critic_loss(weights: Tensors) -> tuple[Tensor, Tensor]:
            q = _q(self.critic, weights, privileged, batch.action)
            return 0.5 * (q - wanted).square().mean(1).sum(), q.mean()

        critic, critic_value, mean_q = _CRITIC.descend(critic_loss, state, rate)

        def actor_loss(weights: Tensors) -> tuple[Tensor, Tensor]:
            action, log_prob = self._sample(weights, seen, noise_now)
            q = _smaller(_q(self.critic, critic, privileged, action))
            return (temperature * log_prob - q).mean(), -log_prob.mean()

        actor, actor_value, entropy = _ACTOR.descend(actor_loss, state, rate)

        def temperature_loss(weights: Tensors) -> tuple[Tensor, Tensor]:
            return weights["log_temperature"] * (entropy - state["target_entropy"]), entropy

        new |= critic | actor | _TEMPERATURE.descend(temperature_loss, state, rate)[0]
        for name in critic:
            if (old := state.get(f"target.{name}")) is not None:
                new[f"target.{name}"] = old + state["tau"] * (critic[name] - old)
        values = (critic_value, actor_value, temperature, entropy, mean_q)
        return new, dict(zip(self.metrics, values, strict=True))

    def _inputs(self, state: Tensors, observations: Tensor) -> tuple[Tensor, Tensor]:
        """What the actor and the critic see of `observations`."""
        return (
            self.actor_input(state, _take(observations, self.actor_columns)),
            self.critic_input(state, _take(observations, self.critic_columns)),
        )

    def _sample(self, weights: Tensors, seen: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed Gaussian action `[B, d]` and its log-probability `[B]`."""
        mean, log_std = _gaussian(self.actor(weights, seen))
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        # log(1 - tanh(raw) ** 2), in a form that stays finite where tanh saturates.
        squash = 2 * (math.log(2) - raw - softplus(-2 * raw))
        return raw.tanh(), (gaussian - squash).sum(1)


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, dim=1)
    return mean, log_std.clamp(*LOG_STD_RANGE)


def _take(observations: Tensor, columns: list[slice]) -> Tensor:
    return torch.cat([observations[:, part] for part in columns], dim=1)


def _q(network: Mlp, weights: Tensors, observations: Tensor, actions: Tensor) -> Tensor:
    """Both twins' values, `[2, B]`."""
    return network(weights, torch.cat([observations, actions], dim=1)).squeeze(-1)


def _smaller(twins: Tensor) -> Tensor:
    return torch.minimum(*twins.unbind())
