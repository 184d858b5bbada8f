"""What `algo.memory` adds to an algorithm: sequences in its batches, and a carry as it acts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.data.fields import RowField, Source
from slipring.data.observations import Leaves, Remembered
from slipring.data.transitions import TransitionBatch
from slipring.policies.memory import RecurrentLayer
from slipring.policies.spec import Answer

SERIAL = RowField("serial", Source.SERIAL, dtype="int64")
CARRY = RowField("carry", Source.CARRY)


def recall(
    layer: RecurrentLayer, weights: Mapping[str, Tensor], batch: Any, length: int, burn_in: int
) -> Any:
    """The last `length` rows of each of the batch's sequences, with `Remembered` observations.

    A sequence may run across episodes and gaps. A row that does not follow the one before it starts
    from the carry that its collector had, so no memory crosses from one episode to another.
    """
    total = burn_in + length

    def steps(values: Any, part: slice) -> Any:
        if isinstance(values, Leaves):
            return Leaves({name: steps(leaf, part) for name, leaf in values.items()})
        return values.unflatten(0, (-1, total))[:, part].flatten(0, 1)

    serial = batch.extras[SERIAL.name].unflatten(0, (-1, total))
    restarts = torch.cat([serial[:, :1] >= 0, serial[:, 1:] != serial[:, :-1] + 1], 1)
    stored = batch.extras[CARRY.name].unflatten(0, (-1, total))
    early, late = slice(burn_in), slice(burn_in, None)
    start = stored[:, late]
    if burn_in:
        seen = layer.select(steps(batch.state, early))
        warm = layer.unroll(weights, seen, stored[:, early], restarts[:, early]).detach()
        warm = warm.unflatten(0, (-1, burn_in))[:, -1:]
        start = torch.where(restarts[:, late, None], start, warm)
    fields = {name: steps(value, late) for name, value in batch.items()}
    state, next_state = fields["state"], fields["next_state"]

    def carries(weights: Mapping[str, Tensor]) -> Tensor:
        return layer.unroll(weights, layer.select(state), start, restarts[:, late])

    now = carries(weights)
    following = layer.step(weights, layer.select(next_state), now)
    fields["state"] = Remembered(state, layer.output(now), lambda w: layer.output(carries(w)))
    fields["next_state"] = Remembered(next_state, layer.output(following))
    return TransitionBatch.from_fields(fields)


def training_memory(weights: Mapping[str, Tensor], observations: Any) -> Any:
    """A batch's `state`, such that a loss's gradient reaches the recurrent layer, if any."""
    if isinstance(observations, Remembered) and observations.recompute:
        return observations._replace(memory=observations.recompute(weights))
    return observations


def act_with_memory(
    layer: RecurrentLayer,
    act: Callable[..., Tensor | Answer],
    weights: Mapping[str, Tensor],
    observations: Any,
    noise: Tensor | None,
    *,
    carry: Tensor,
    **action_info: Tensor,
) -> Answer:
    """An algorithm's `act`, behind one step of its recurrent layer."""
    carry = layer.step(weights, observations, carry)
    result = act(weights, Remembered(observations, layer.output(carry)), noise, **action_info)
    return (
        result._replace(carry=carry) if isinstance(result, Answer) else Answer(result, carry=carry)
    )
