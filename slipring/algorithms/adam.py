"""Gradient descent with Adam, as pure functions of named tensors."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from slipring.configs.schema import AdamConfig
from slipring.data.tensors import Tensors
from slipring.policies.averaging import average
from slipring.policies.batch_norm import FIXED

EPSILON = 1e-8
# Far too small to move a weight. Without it the moments of dead units decay into denormal numbers,
# which slow an update by a sixth; flushing those is a per-thread mode that a caller may not have.
FLOOR = 1e-25


def gradient_limit(config: AdamConfig) -> float:
    """The norm that each optimiser's gradient is clipped to, or 0 for none."""
    return 0.0 if isinstance(config.max_grad_norm, str) else config.max_grad_norm


class Adam:
    """The Adam optimiser, for the tensors of a state whose names start with `prefix`.

    Its moments and its `learning_rate` are tensors of that state too.
    """

    def __init__(
        self,
        prefix: str,
        config: AdamConfig,
        *,
        decay: bool = True,
        also: Sequence[str] = (),
        rate: str = "learning_rate",
        constrain: Callable[[Tensors], Tensors] = dict,
    ) -> None:
        """It `also` trains those of further prefixes. `rate` names its learning rate.

        `constrain` corrects the weights after each step, as a network's `head.constrain` does.
        """
        self._constrain = constrain
        self._prefixes, self._rate = tuple(f"{name}." for name in (prefix, *also)), rate
        self._clips = gradient_limit(config) > 0
        self._prefix, self._betas = prefix, config.adam_betas
        self._decay = config.weight_decay if decay else 0.0

    def initial(self, state: Mapping[str, Tensor]) -> Tensors:
        moments = {
            f"adam.{moment}.{name}": torch.zeros_like(weight)
            for name, weight in self._own(state).items()
            for moment in ("m", "v")
        }
        return moments | self._clock(torch.tensor(1))

    def descend(
        self, loss: Callable[[Tensors], tuple[Tensor, Tensors]], state: Tensors
    ) -> tuple[Tensors, Tensor, Tensors]:
        """One step on `loss`, which maps a state to a scalar and named auxiliary outputs.

        Returns the tensors that change, the loss and the outputs. Among several learners, one
        collective averages the gradients, the loss and the outputs that are scalars. Outputs that
        are a network's running statistics go among the tensors that change.
        """
        weights = {name: w.detach().requires_grad_() for name, w in self._own(state).items()}
        with torch.enable_grad():
            value, aux = loss(state | weights)
            gradients = torch.autograd.grad(value, [*weights.values()], materialize_grads=True)
        aux = {name: output.detach() for name, output in aux.items()}
        scalars = [name for name, output in aux.items() if output.ndim == 0]
        *means, value = average([*gradients, *(aux[name] for name in scalars), value.detach()])
        aux |= zip(scalars, means[len(weights) :], strict=True)
        means = means[: len(weights)]
        if self._clips:
            norm = torch.stack([mean.square().sum() for mean in means]).sum().sqrt()
            scale = (state["max_grad_norm"] / (norm + 1e-6)).clamp(max=1)
            means = [mean * scale for mean in means]
        kept = {name: aux.pop(name) for name in list(aux) if name.startswith(FIXED)}
        return self.step(dict(zip(weights, means, strict=True)), state) | kept, value, aux

    def step(self, gradients: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Tensors:
        """The tensors that change for these gradients, which all learners must agree on."""
        first, second = self._betas
        rate = state[self._rate] * state[f"adam.gain.{self._prefix}"]
        epsilon = state[f"adam.epsilon.{self._prefix}"]
        changed = self._clock(state[f"adam.step.{self._prefix}"] + 1)
        for name, gradient in gradients.items():
            m = first * state[f"adam.m.{name}"] + (1 - first) * gradient + FLOOR
            v = second * state[f"adam.v.{name}"] + (1 - second) * gradient.square() + FLOOR
            changed[f"adam.m.{name}"], changed[f"adam.v.{name}"] = m, v
            weight = state[name]
            if self._decay:
                weight = weight * (1 - state[self._rate] * self._decay)
            changed[name] = weight - rate * m / (v.sqrt() + epsilon)
        return self._constrain(changed)

    def _own(self, state: Mapping[str, Tensor]) -> Tensors:
        return {k: v for k, v in state.items() if f"{k}.".startswith(self._prefixes)}

    def _clock(self, step: Tensor) -> Tensors:
        """The bias corrections of the coming step, folded into two scalars.

        They are worked out one step early and kept in the state. Otherwise the compiler moves
        the powers into the loop over the weights, which triples its time.
        """
        root = (1 - self._betas[1] ** step.double()).sqrt()
        return {
            f"adam.step.{self._prefix}": step,
            f"adam.gain.{self._prefix}": (root / (1 - self._betas[0] ** step.double())).float(),
            f"adam.epsilon.{self._prefix}": (EPSILON * root).float(),
        }
