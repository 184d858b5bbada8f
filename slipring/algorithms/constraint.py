"""A budget on cost, held by a Lagrange multiplier."""

import torch
from torch import Tensor

from slipring.algorithms.algorithm import Algorithm, Batch, Update
from slipring.algorithms.critics import TwinCritic
from slipring.configs import ConfigError
from slipring.data.tensors import Tensors
from slipring.policies.averaging import average


class Constraint:
    """A cost constraint: twin cost critics and a Lagrange multiplier.

    The multiplier is the price of cost: it rises while the policy's cost is over the budget.
    """

    metrics = ("cost_estimate", "multiplier")

    def __init__(self, owner: Algorithm) -> None:
        self._config = config = owner.config
        if config.gamma == 1:
            raise ConfigError("algo.gamma", "must be below 1 for algo.cost_budget")
        self.critic = TwinCritic("cost_critic", owner, cost=True)

    def initial(self, generator: torch.Generator) -> Tensors:
        return self.critic.initial(generator) | {"multiplier": torch.tensor(0.0)}

    def hyperparameters(self) -> dict[str, float]:
        names = ("cost_budget", "multiplier_rate", "max_multiplier")
        return {name: getattr(self._config, name) for name in names}

    def priced(self, state: Tensors, batch: Batch) -> Tensor:
        return batch.reward - state["multiplier"] * batch.cost

    def update(self, state: Tensors, batch: Batch, next_action: Tensor) -> Update:
        """`next_action` is the policy's own, so its value is what the policy costs from there."""
        changed = self.critic.fit(state, batch, batch.cost, next_action).changed
        to_come = self.critic.pessimistic(self.critic.values(state, batch.next_state, next_action))
        (estimate,) = average([(1 - state["gamma"]) * to_come.mean()])
        # Relative to the budget, so that one rate suits costs of any size.
        excess = (estimate - state["cost_budget"]) / state["cost_budget"].clamp(min=1e-6)
        multiplier = state["multiplier"] + state["multiplier_rate"] * excess.clamp(-1, 1)
        changed["multiplier"] = torch.minimum(multiplier.clamp(min=0), state["max_multiplier"])
        return Update(changed, {"cost_estimate": estimate, "multiplier": state["multiplier"]})
