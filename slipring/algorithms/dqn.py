"""Deep Q-learning: double, dueling, masked, over candidate actions, and as an ensemble."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.algorithms.adam import Adam
from slipring.algorithms.algorithm import (
    STEPS_TRAINED,
    Algorithm,
    Batch,
    Update,
    as_uniform,
    discount,
    row_mean,
)
from slipring.algorithms.recurrence import training_memory
from slipring.algorithms.targets import follow, initial_targets, with_targets
from slipring.data.fields import FIELDS
from slipring.data.layout import CANDIDATES
from slipring.data.tensors import Tensors
from slipring.policies.network import Network

_TARGET_FIELDS = {"max": (), "sarsa": ("next_action",), "monte_carlo": ("cum_reward",)}
# Below any value, and finite, so that a state with no available action gives no NaN.
_NEVER = -1e30


class Dqn(Algorithm):
    """Deep Q-learning, for a Discrete action space."""

    discrete = True
    metrics: tuple[str, ...] = ("critic_loss", "q", "epsilon")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.use_memory()
        self.use_reward_normalizer()
        config, self.count = self.config, self.actions.count
        # A score for each action, and a draw against epsilon; then each episode's acting head.
        self.act_noise, self.episode_noise = self.count + 1, int(config.heads > 1)
        offered = [column.name for column in self.layout.action_info]
        self.fields += tuple(name for name, field in FIELDS.items() if field["key"] in offered)
        self.fields += _TARGET_FIELDS[config.target] + ("bootstrap_mask",) * (config.heads > 1)
        candidates = self.layout.action_info_column(CANDIDATES)
        shape: dict[str, Any] = {
            # A candidate is an input; without candidates each action is an output.
            "outputs": (1 if candidates else self.count) + config.dueling,
            "extra_inputs": candidates.shape[1] if candidates else 0,
            "copies": config.heads if config.heads > 1 else None,
        }
        self.networks = [Network("q", config, self.layout, **shape)]
        if config.prior_scale:
            # Never trained: it keeps the heads apart wherever there are no data yet.
            self.networks.append(Network("prior", config, self.layout, **shape))
        self.adam = Adam("q", config, also=[self.recurrent.name] if self.recurrent else [])

    def initial_state(self, generator: torch.Generator) -> Tensors:
        epsilon = 1.0 if self.config.epsilon_steps else self.config.epsilon
        state = self.counters() | {"epsilon": torch.tensor(epsilon)}
        for network in self.every_network():
            state |= network.initial(generator)
        return state | self.adam.initial(state) | initial_targets(state, "q")

    def hyperparameters(self) -> dict[str, float]:
        config = self.config
        schedule = {"last_epsilon": config.epsilon, "epsilon_steps": max(1, config.epsilon_steps)}
        return super().hyperparameters() | schedule | {STEPS_TRAINED: 0.0}

    def policy_weights(self, state: Mapping[str, Tensor]) -> Tensors:
        weights = {k: v for network in self.every_network() for k, v in network.own(state).items()}
        return weights | {"epsilon": state["epsilon"]}

    def act(
        self,
        weights: Mapping[str, Tensor],
        observations: Tensor,
        noise: Tensor | None,
        unavailable: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> Tensor:
        q, heads = self._q(weights, observations, unavailable, candidates), self.config.heads
        if noise is None or heads == 1:
            scores = q.mean(0)
        else:
            head = (as_uniform(noise[:, -1]) * heads).long().clamp(max=heads - 1)
            scores = q[head, torch.arange(len(head), device=q.device)]
        if noise is not None:
            explore = as_uniform(noise[:, self.count, None]) < weights["epsilon"]
            scores = torch.where(explore, noise[:, : self.count], scores)
        return _best(scores, unavailable).float()

    def update(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        batch = self.recall(state, batch)
        new = self.advance(state, batch)
        state = state | new
        td_target = self._td_target(state, batch)
        action_info = batch.curr_unavailable_actions_mask, batch.curr_available_actions

        def loss(weights: Tensors) -> tuple[Tensor, Tensors]:
            seen = training_memory(weights, batch.state)
            q = _pick(self._trained(weights, seen, *action_info), batch.action)
            errors = q - td_target
            losses = 0.5 * errors.square()
            if batch.bootstrap_mask is not None:
                losses = losses * batch.bootstrap_mask.T
            return row_mean(losses, batch).sum(), {"q": q.mean(), "errors": errors.abs().mean(0)}

        changed, value, aux = self.adam.descend(loss, state)
        falling = 1 + state[STEPS_TRAINED] / state["epsilon_steps"] * (state["last_epsilon"] - 1)
        # A policy that comes from another run does not start exploring again.
        new["epsilon"] = torch.minimum(falling, state["epsilon"]).maximum(state["last_epsilon"])
        metrics = {"critic_loss": value, "q": aux["q"], "epsilon": new["epsilon"]}
        return Update(new | changed | follow(state, changed), metrics, aux["errors"])

    def _td_target(self, state: Tensors, batch: Batch) -> Tensor:
        if self.config.target == "monte_carlo":
            return self.scaled(state, batch.cum_reward)
        unavailable = batch.next_unavailable_actions_mask
        next_inputs = batch.next_state, unavailable, batch.next_available_actions
        values = self._trained(with_targets(state), *next_inputs)
        action = _best(
            self._trained(state, *next_inputs) if self.config.double else values, unavailable
        )
        if self.config.target == "sarsa":
            # After a truncation no action was taken, so the best one stands in.
            action = torch.where(batch.truncated[:, None], action, batch.next_action)
        return self.scaled(state, batch.reward) + discount(state, batch) * _pick(values, action)

    def _trained(self, weights: Tensors, every: Tensor, *action_info: Tensor | None) -> Tensor:
        return self._q(weights, self.networks[0].select(every), *action_info, dtype=self.dtype)

    def _q(
        self,
        weights: Mapping[str, Tensor],
        seen: Tensor,
        unavailable: Tensor | None = None,
        candidates: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Each head's value of each action, `[K, B, A]`."""
        q, *priors = (self._outputs(net, weights, seen, candidates, dtype) for net in self.networks)
        for prior in priors:
            q = q + self.config.prior_scale * prior
        if not self.config.dueling:
            return q if candidates is None else q.squeeze(-1)
        if candidates is None:
            advantage, value = q[..., :-1], q[..., -1:]
        else:
            advantage, value = q[..., 0], _mean(q[..., 1], unavailable)
        return value + advantage - _mean(advantage, unavailable)

    def _outputs(
        self,
        network: Network,
        weights: Mapping[str, Tensor],
        seen: Tensor,
        candidates: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`[K, B, outputs]`, or `[K, B, A, outputs]` with candidates."""
        x = network.encode(weights, seen, dtype)
        if candidates is not None:
            x = torch.cat([x[:, None].expand(-1, self.count, -1), candidates], -1)
        outputs = network.head(weights, x.flatten(0, -2), dtype)
        return outputs.reshape(self.config.heads, *x.shape[:-1], outputs.shape[-1])


def _best(scores: Tensor, unavailable: Tensor | None) -> Tensor:
    """The index of the best available action, `[..., B, 1]`."""
    if unavailable is not None:
        scores = torch.where(unavailable, _NEVER, scores)
    return scores.argmax(-1, keepdim=True)


def _pick(values: Tensor, index: Tensor) -> Tensor:
    """`[K, B]` of `[K, B, A]`. A comparison fuses where a gather's gradient does not."""
    chosen = torch.arange(values.shape[-1], device=values.device) == index
    return torch.where(chosen, values, 0.0).sum(-1)


def _mean(values: Tensor, unavailable: Tensor | None) -> Tensor:
    """Over the available actions, so that padding changes nothing."""
    if unavailable is None:
        return values.mean(-1, keepdim=True)
    count = (~unavailable).sum(-1, keepdim=True).clamp(min=1)
    return torch.where(unavailable, 0.0, values).sum(-1, keepdim=True) / count
