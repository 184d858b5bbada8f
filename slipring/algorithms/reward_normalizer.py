"""Rewards scaled by the running discounted return, so that values have one size in every task."""

from collections.abc import Mapping

import torch
from torch import Tensor

from slipring.data.fields import RowField, Source
from slipring.data.tensors import Tensors
from slipring.policies.averaging import average
from slipring.policies.normalizer import Normalizer

RUNNING_RETURN = RowField("running_return", Source.RUNNING_SUM)
# No running return that has been sampled is larger than this, once it is scaled.
LARGEST_RETURN = 5.0
_MOMENTS = Normalizer(name="returns", size=1, enabled=True)
PEAK = "returns.peak"
# The divisor while every reward has been zero.
_LEAST = 1e-12


def initial() -> Tensors:
    return _MOMENTS.initial() | {PEAK: torch.tensor(0.0)}


def observe(state: Mapping[str, Tensor], returns: Tensor, rewards: Tensor, step: Tensor) -> Tensors:
    """The statistics after update number `step`, whose batch has these `[B]` values."""
    # A row's later rewards are not in its running return. Among several learners a peak is
    # approached in steps, since their one collective is a mean.
    largest = torch.maximum(returns.abs(), rewards.abs()).amax()
    (peak,) = average([torch.maximum(state[PEAK], largest)])
    return _MOMENTS.observe(state, returns[:, None], step) | {PEAK: peak}


def factor(state: Mapping[str, Tensor]) -> Tensor:
    """What rewards are multiplied by."""
    deviation = state["returns.variance"][0].sqrt()
    return 1 / torch.maximum(deviation, state[PEAK] / LARGEST_RETURN).clamp(min=_LEAST)
