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
        counts: Tensor,
        totals: Tensors,
        sampling: Tensors,
    ) -> tuple[()]:
        """`leaves` are the batch's observations, by field and index; `fields` is the rest of it.

        `counts` are those of all and of skipped steps, and `totals` each metric's sum and count.
        One tensor for all would tie the actor's step to the critic's. `sampling` is the sampler's
        `feedback`.
        """
        batch = as_batch(self.schema, self.sampler.weigh(fields, sampling), leaves)
        with averaging(self.mean):
            changed, metrics, errors = self.function(dict(state), batch, noise)
        if unknown := [*metrics.keys() - totals.keys(), *changed.keys() - state.keys()]:
            raise KeyError(f"the update returned {unknown}, which are not in its metrics or state")

        one = torch.ones((), device=counts.device)
        added = {name: torch.stack([value.detach(), one]) for name, value in metrics.items()}
        skipped = torch.zeros_like(one)
        if self.guarded:
            # One reduction over all, since a GPU would launch a kernel or two for each tensor.
            fine = flatten(t for t in changed.values() if t.is_floating_point()).isfinite().all()
            changed = {name: torch.where(fine, new, state[name]) for name, new in changed.items()}
            added = {name: torch.where(fine, pair, 0) for name, pair in added.items()}
            skipped = torch.where(fine, 0, one)
        counts.add_(torch.stack([one, skipped]))
        for name, pair in added.items():
            totals[name].add_(pair)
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
