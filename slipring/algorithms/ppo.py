"""Proximal policy optimisation, with rollouts from the current weights or from those before."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.algorithms.adam import Adam
from slipring.algorithms.advantages import advantages_and_errors
from slipring.algorithms.algorithm import Batch, Update
from slipring.algorithms.on_policy import OnPolicyAlgorithm
from slipring.configs import ConfigError
from slipring.data.fields import RowField, Source
from slipring.data.layout import CANDIDATES, UNAVAILABLE
from slipring.data.tensors import Tensors
from slipring.policies.actions import ActionSpec
from slipring.policies.averaging import average
from slipring.policies.distributions import ActionDistribution, parameter_count
from slipring.policies.mlp import Mlp
from slipring.policies.network import Network
from slipring.policies.normalizer import Normalizer
from slipring.policies.spec import Answer

# The adaptive schedule's factor for one update, and the rates that it keeps between.
RATE_STEP, RATE_RANGE = 1.5, (1e-5, 1e-2)


class Ppo(OnPolicyAlgorithm):
    """PPO with GAE, for any action space.

    The learner computes the old log-probabilities and values itself, with the arithmetic of its
    updates, and the normalisers change only between rollouts. So a rollout's first ratios are 1.
    """

    fields = (
        *OnPolicyAlgorithm.fields,
        *(RowField(name, Source.LEARNER) for name in ("log_prob", "value", "advantage", "target")),
    )
    metrics: tuple[str, ...] = (
        "actor_loss",
        "critic_loss",
        "entropy",
        "kl",
        "clip_fraction",
        "explained_variance",
        "learning_rate",
    )

    @classmethod
    def accepts(cls, actions: ActionSpec) -> bool:
        return True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config, layout = self.config, self.layout
        if layout.action_info_column(CANDIDATES):
            raise ConfigError("algo.name", "only dqn chooses among info['action_features']")
        if layout.action_info_column(UNAVAILABLE):
            self.fields += ("curr_unavailable_actions_mask",)
        self.use_memory()
        self.act_noise = parameter_count(self.actions)
        self.actor = Network("actor", config, layout, outputs=self.act_noise)
        self.critic = Network("critic", config, layout, outputs=1, critic=True)
        self.networks = [self.actor, self.critic]
        self.adam = Adam("actor", config, also=[net.name for net in self.every_network()[1:]])
        # Critics learn returns in the units of these statistics.
        self.returns = Normalizer(name="returns", size=1, enabled=config.normalize_returns)

    def initial_state(self, generator: torch.Generator) -> Tensors:
        state = {
            "actor.log_std": torch.full([self.actions.size], math.log(self.config.initial_std))
        }
        for network in self.every_network():
            state |= network.initial(generator)
        # A small last layer starts the policy the same in every state.
        for network, gain in ((self.actor, 0.01), (self.critic, 1.0)):
            if isinstance(network.head, Mlp):
                state |= network.head.orthogonal(generator, gain)
        counters = {"rollouts": torch.tensor(0), "rate_factor": torch.tensor(1.0)}
        return state | self.adam.initial(state) | self.returns.initial() | counters

    def hyperparameters(self) -> dict[str, float]:
        names = ("gae_lambda", "clip_range", "entropy_weight", "value_weight", "target_kl")
        return super().hyperparameters() | {name: getattr(self.config, name) for name in names}

    def act(
        self,
        weights: Mapping[str, Tensor],
        observations: Tensor,
        noise: Tensor | None,
        unavailable: Tensor | None = None,
    ) -> Tensor | Answer:
        outputs = self.actor(weights, observations)
        policy = ActionDistribution(self.actions, outputs, weights["actor.log_std"], unavailable)
        action = policy.sample(noise)
        return (
            Answer(action, {"served_log_prob": policy.log_prob(action)})
            if self.overlaps
            else action
        )

    def assess(self, state: Tensors, batch: Batch) -> Tensors:
        batch = self.recall(state, batch)
        return {
            "log_prob": self._policy(state, batch).log_prob(batch.action),
            "value": self._value(state, batch.state),
            "next_value": self._value(state, batch.next_state),
        }

    def prepare(self, state: Tensors, rollout: dict[str, Any]) -> tuple[Tensors, Tensors]:
        value, following = (self.returns.invert(state, rollout[k]) for k in ("value", "next_value"))
        bootstrap = torch.where(rollout["done"], 0.0, state["gamma"] * following)
        ratios = (rollout["log_prob"] - rollout["served_log_prob"]).exp() if self.overlaps else None
        advantage, error = advantages_and_errors(
            rollout["reward"] + bootstrap - value,
            rollout["serial"],
            state["gamma"] * state["gae_lambda"],
            ratios,
        )
        advantage = (advantage - advantage.mean()) / (advantage.std().nan_to_num() + 1e-8)
        changed = {"rollouts": state["rollouts"] + 1}
        changed |= self.returns.observe(state, (value + error)[:, None], changed["rollouts"])
        return changed, {
            "log_prob": rollout["log_prob"],
            "advantage": advantage if ratios is None else advantage * ratios.clamp(max=1),
            "value": self.returns(changed, value),
            "target": self.returns(changed, value + error),
        }

    def update(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        old, clip = batch.extras, state["clip_range"]

        def loss(weights: Tensors) -> tuple[Tensor, Tensors]:
            rows = self.recall(weights, batch)
            policy = self._policy(weights, rows)
            log_ratio = policy.log_prob(rows.action) - old["log_prob"]
            ratio, entropy = log_ratio.exp(), policy.entropy()
            clipped = ratio.clamp(1 - clip, 1 + clip)
            actor_loss = -torch.minimum(ratio * old["advantage"], clipped * old["advantage"]).mean()
            critic_loss = (self._value(weights, rows.state) - old["target"]).square().mean()
            total = actor_loss + state["value_weight"] * critic_loss
            return total - state["entropy_weight"] * entropy, {
                "actor_loss": actor_loss,
                "critic_loss": critic_loss,
                "entropy": entropy,
                "kl": (ratio - 1 - log_ratio).mean(),
                "clip_fraction": (ratio != clipped).float().mean(),
            }

        adaptive = self.config.lr_schedule == "adaptive"
        rate = state["learning_rate"] * (state["rate_factor"] if adaptive else 1)
        changed, _, metrics = self.adam.descend(loss, state | {"learning_rate": rate})
        if adaptive:
            changed["rate_factor"] = _adapted(rate, metrics["kl"], state) / state["learning_rate"]
        left, spread = average([(old["target"] - old["value"]).var(), old["target"].var()])
        explained = (1 - left / spread).nan_to_num(0, 0, 0)
        return Update(changed, metrics | {"explained_variance": explained, "learning_rate": rate})

    def _policy(self, weights: Tensors, batch: Batch) -> ActionDistribution:
        outputs = self.actor(weights, self.actor.select(batch.state), dtype=self.dtype)
        unavailable = batch.curr_unavailable_actions_mask
        return ActionDistribution(self.actions, outputs, weights["actor.log_std"], unavailable)

    def _value(self, weights: Tensors, observations: Tensor) -> Tensor:
        return self.critic(weights, self.critic.select(observations), dtype=self.dtype)[:, 0]


class Appo(Ppo):
    """PPO that collects during its updates, one rollout behind, and corrects that by V-trace."""

    overlaps = True
    fields = (*Ppo.fields, RowField("served_log_prob", Source.SERVED))


def _adapted(rate: Tensor, kl: Tensor, state: Tensors) -> Tensor:
    """The next rate. A rollout's first update has a KL of zero, which says nothing."""
    target = state["target_kl"]
    slower, faster = (
        (rate / RATE_STEP).clamp(min=RATE_RANGE[0]),
        (rate * RATE_STEP).clamp(max=RATE_RANGE[1]),
    )
    return torch.where(
        kl > 2 * target, slower, torch.where((kl > 1e-8) & (kl < target / 2), faster, rate)
    )
