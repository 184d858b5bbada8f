"""Transitions, observation groups and the packed row schema."""

from typing import TYPE_CHECKING

from slipring.lazy import lazy_exports

if TYPE_CHECKING:
    from slipring.data.observations import (
        dict_to_tensordict,
        flatten_dict_observation,
        flatten_observation_groups,
    )
    from slipring.data.transitions import (
        Transition,
        TransitionBatch,
        filter_batch_by_bootstrap_mask,
    )

__all__ = [
    "Transition",
    "TransitionBatch",
    "dict_to_tensordict",
    "filter_batch_by_bootstrap_mask",
    "flatten_dict_observation",
    "flatten_observation_groups",
]
__getattr__ = lazy_exports(__name__, __all__, ["data.transitions", "data.observations"])
