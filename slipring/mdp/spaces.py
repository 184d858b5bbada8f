"""The Gymnasium space that a batch of tensors implies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces


def space_of(observations: Any) -> spaces.Space[Any]:
    """One environment's space, from a batch of tensors or nested mappings of them."""
    if isinstance(observations, Mapping):
        return spaces.Dict({key: space_of(value) for key, value in observations.items()})
    shape = tuple(observations.shape[1:])
    if not observations.is_floating_point() and observations.dtype != torch.bool:
        limits = torch.iinfo(observations.dtype)
        return spaces.Box(limits.min, limits.max, shape, np.dtype(limits.dtype).type)
    return spaces.Box(-np.inf, np.inf, shape, np.float32)
