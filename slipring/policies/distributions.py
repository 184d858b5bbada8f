"""A policy's distribution over any action space: a Gaussian or a categorical for each part."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from slipring.policies.actions import ActionSpec

# The logit of an unavailable action. Finite, so that its zero probability gives no NaN.
_NEVER = -1e9
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def parameter_count(actions: ActionSpec) -> int:
    """A mean for each continuous value and a logit for each choice, and so the noise it takes."""
    return sum(part.count or part.size for part in actions.parts)


class ActionDistribution:
    """Independent parts, for B states. The Gaussians are not squashed."""

    def __init__(
        self, actions: ActionSpec, outputs: Tensor, log_std: Tensor, unavailable: Tensor | None
    ) -> None:
        """`outputs` is `[B, parameter_count]`. `log_std` is `[size]`, for continuous parts."""
        self._actions, self._outputs = actions, outputs
        self._log_std, self._unavailable = log_std, unavailable

    def _parts(self) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Each one's columns in an action and in noise, and its mean and log std, or its logits."""
        actions, start = self._actions, 0
        for part, columns, mask in zip(
            actions.parts, actions.columns, actions.mask_columns, strict=True
        ):
            own = slice(start, start := start + (part.count or part.size))
            values = self._outputs[:, own]
            if part.count and self._unavailable is not None:
                values = torch.where(self._unavailable[:, mask], _NEVER, values)
            yield columns, own, values, None if part.count else self._log_std[columns]

    def sample(self, noise: Tensor | None) -> Tensor:
        """`[B, size]` actions from standard normal `noise`; without it, the most likely ones."""
        parts = []
        for _, own, values, log_std in self._parts():
            if noise is not None and log_std is not None:
                values = torch.addcmul(values, log_std.exp(), noise[:, own])
            elif noise is not None:
                # The largest logit plus Gumbel noise is a draw from their softmax.
                values = values - torch.special.log_ndtr(noise[:, own]).neg().log()
            parts.append(values.argmax(1, keepdim=True).float() if log_std is None else values)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def log_prob(self, action: Tensor) -> Tensor:
        """`[B]`, for `[B, size]` actions."""
        terms = []
        for columns, _, values, log_std in self._parts():
            if log_std is None:
                # A comparison fuses where a gather's gradient does not.
                chosen = torch.arange(values.shape[1], device=values.device) == action[:, columns]
                terms.append(torch.where(chosen, values.log_softmax(1), 0.0).sum(1))
            else:
                deviation = (action[:, columns] - values) * log_std.neg().exp()
                terms.append((-0.5 * deviation.square() - log_std - _HALF_LOG_TAU).sum(1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        """Its mean over the states."""
        terms = [
            -(values.softmax(1) * values.log_softmax(1)).sum(1).mean()
            if log_std is None
            else (log_std + 0.5 + _HALF_LOG_TAU).sum()
            for _, _, values, log_std in self._parts()
        ]
        return sum(terms[1:], terms[0])
