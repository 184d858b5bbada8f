"""Generalised advantage estimation and V-trace, over a flat rollout of many environments."""

import torch
from torch import Tensor


def advantages_and_errors(
    td_errors: Tensor, serial: Tensor, decay: Tensor, ratios: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's advantage, and by how much its value should change. All are `[rows]`.

    The sum of later TD errors runs for as long as `serial` goes up by one, and `decay` is
    gamma times lambda. Without `ratios` both results are GAE's. With the probability ratios of the
    trained policy to the one that acted, they are V-trace's, with both of its clips at 1.
    """
    follows = torch.cat([serial[1:] == serial[:-1] + 1, serial[:1] < 0]) * decay
    if ratios is None:
        return (sums := _sum_backwards(td_errors, follows)), sums
    weights = ratios.clamp(max=1)
    errors = _sum_backwards(weights * td_errors, weights * follows)
    return td_errors + follows * errors.roll(-1), errors


def _sum_backwards(terms: Tensor, factors: Tensor) -> Tensor:
    """`sums[i] = terms[i] + factors[i] * sums[i + 1]`, in a logarithmic number of passes."""
    sums, factors, reach = terms.clone(), factors.clone(), 1
    while reach < len(sums):
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] *= factors[reach:].clone()
        reach *= 2
    return sums
