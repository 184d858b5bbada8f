"""One update of an algorithm, applied in place to the learner's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.algorithms.algorithm import UpdateFunction
from slipring.data.fields import OBSERVED
from slipring.data.observations import network_input
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors, flatten
from slipring.data.transitions import TransitionBatch
from slipring.learner.samplers import Sampler
from slipring.policies.averaging import Mean, averaging


@dataclass(frozen=True, kw_only=True)
class InPlaceUpdate:
    """An algorithm's pure update function, with the writes that make its result take effect."""

    function: UpdateFunction
    metrics: tuple[str, ...]
    schema: RowSchema
    sampler: type[Sampler]
    # Whether a step that makes anything non-finite changes nothing.
    guarded: bool
    mean: Mean | None

    def __call__(
        self,
        *,
        state: Tensors,
        fields: Tensors,
        leaves: dict[tuple[str, int], Tensor],
        noise: Tensor,
        totals: Tensor,
        sampling: Tensors,
    ) -> tuple[()]:
        """`leaves` are the batch's observations, by field and index; `fields` is the rest of it.

        `totals` are each metric's sum, each one's count, and the counts of all and of skipped
        steps. `sampling` is the sampler's `feedback`.
        """
        batch = as_batch(self.schema, self.sampler.weigh(fields, sampling), leaves)
        with averaging(self.mean):
            changed, metrics, errors = self.function(dict(state), batch, noise)
        if unknown := [*metrics.keys() - self.metrics, *changed.keys() - state.keys()]:
            raise KeyError(f"the update returned {unknown}, which are not in its metrics or state")

        zero, one = totals.new_zeros(()), totals.new_ones(())
        sums = [metrics[name].detach() if name in metrics else zero for name in self.metrics]
        counts = [one if name in metrics else zero for name in self.metrics]
        added = torch.stack([*sums, *counts, one, zero])
        if self.guarded:
            # One reduction over all, since a GPU would launch a kernel or two for each tensor.
            fine = flatten(t for t in changed.values() if t.is_floating_point()).isfinite().all()
            changed = {name: torch.where(fine, new, state[name]) for name, new in changed.items()}
            added = torch.where(fine, added, torch.stack([*[zero] * 2 * len(sums), one, one]))
        totals.add_(added)
        self.sampler.learn(errors, sampling)
        _assign(state, changed)
        return ()


def as_batch(
    schema: RowSchema, fields: Tensors, leaves: dict[tuple[str, int], Tensor]
) -> TransitionBatch:
    """A batch as an algorithm gets it, from its `fields` and the `leaves` of its observations."""
    columns = schema.layout.leaves
    observations = {
        f.name: network_input(columns, [leaves[f.name, i] for i in range(len(columns))])
        for f in schema.fields_from(*OBSERVED)
    }
    return TransitionBatch.from_fields(fields | observations)


def _assign(state: Tensors, changed: Tensors) -> None:
    # A new value that is an old tensor of the state must be read before that is overwritten.
    # The compiler would drop a plain clone.
    old = [tensor.untyped_storage() for tensor in state.values()]
    kept = {id(storage) for storage in old}
    changed = {
        k: v.maximum(v) if id(v.untyped_storage()) in kept else v for k, v in changed.items()
    }
    for name, tensor in changed.items():
        state[name].copy_(tensor)
