"""From the values of named terms to a reward, a termination or a verdict. None reads a value."""

import functools
import operator
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from slipring.mdp.component import ComponentError
from slipring.mdp.metadata import Metadata

GRACE_STEPS = 5


class Term(Protocol):
    """A component or stateful reward, as a combiner sees it."""

    @property
    def metadata(self) -> Metadata: ...


def _per_env(name: str, value: Tensor, like: Tensor) -> Tensor:
    # Anything else would broadcast against the other terms in silence.
    if value.shape != like.shape:
        raise ComponentError(f"{name} has shape {list(value.shape)}, expected {list(like.shape)}")
    return value


def combine_rewards(
    terms: Mapping[str, Term],
    values: Mapping[str, Tensor],
    steps: Tensor,
    *,
    grace_steps: int = GRACE_STEPS,
    region_weights: Tensor | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The total, and each term as it went into it. `steps` is 1 in an episode's first step.

    `region_weights` is `[R]` or `[N, R]`; without it the regions count alike. `weights` are
    scalars that stand for the terms' own, so that compiled code need not hold those.
    """
    added, factors, logged = [], [], {}
    for name, term in terms.items():
        rule, value = term.metadata, values[name]
        value = value if value.is_floating_point() else value.float()
        if rule.use_region_weights:
            if value.ndim != 2:
                raise ComponentError(
                    f"reward {name} has shape {list(value.shape)}, expected [N, R]"
                )
            shares = torch.ones_like(value) if region_weights is None else region_weights
            value = (value * shares).sum(-1) / shares.sum(-1).clamp(min=1e-30)
        value = _per_env(f"reward {name}", value, steps)
        if rule.zero_during_grace_period:
            value = torch.where(steps <= grace_steps, 0.0, value)
        if rule.multiplicative:
            factors.append(value)
        elif rule.weight is None:
            raise ComponentError(f"reward {name} needs a weight, or multiplicative")
        else:
            value = value * (rule.weight if weights is None else weights[name])
            if (rule.min_value, rule.max_value) != (None, None):
                value = value.clamp(rule.min_value, rule.max_value)
            added.append(value)
        logged[name] = value
    if factors:
        added.append(functools.reduce(operator.mul, factors))
    total = functools.reduce(operator.add, added) if added else torch.zeros_like(steps).float()
    return total, logged


def combine_terminations(
    values: Mapping[str, Tensor], steps: Tensor, *, max_episode_steps: int | None = None
) -> tuple[Tensor, Tensor]:
    """Terminated, where any term is true; and truncated, where the time limit is reached."""
    terminated = never = torch.zeros_like(steps, dtype=torch.bool)
    for name, value in values.items():
        if value.dtype != torch.bool:
            raise ComponentError(f"termination {name} is {value.dtype}, expected booleans")
        terminated = terminated | _per_env(f"termination {name}", value, steps)
    return terminated, never.clone() if max_episode_steps is None else steps >= max_episode_steps


def combine_evaluations(
    terms: Mapping[str, Term], values: Mapping[str, Tensor], steps: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Where any term fails, and where each that has a threshold does. Equality passes."""
    failed, failures = torch.zeros_like(steps, dtype=torch.bool), {}
    for name, term in terms.items():
        rule, value = term.metadata, _per_env(f"evaluation {name}", values[name], steps)
        if rule.threshold is not None:
            failures[name] = value > rule.threshold if rule.fail_above else value < rule.threshold
            failed = failed | failures[name]
    return failed, failures
