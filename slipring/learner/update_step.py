"""One update as a function of a flat list of tensors, which is what compilers take."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from slipring.algorithms.algorithm import UpdateFunction
from slipring.data.observations import flatten_leaves
from slipring.data.transitions import TransitionBatch
from slipring.learner.priorities import reassess
from slipring.policies.averaging import Mean, averaging


@dataclass(frozen=True, kw_only=True)
class InPlaceUpdate:
    function: UpdateFunction
    metrics: tuple[str, ...]
    state_names: tuple[str, ...]
    # Each batch field, with its number of leaves if it is an observation.
    fields: dict[str, int | None]
    # Whether a step that makes anything non-finite changes nothing.
    guarded: bool
    mean: Mean | None

    def __call__(self, *tensors: Tensor) -> tuple[()]:
        """Takes the state, the batch's fields, the noise and the totals, and then any priorities.

        Totals are each metric's sum, each one's count, and the counts of all and of skipped steps.
        """
        supply = iter(tensors)
        state = {name: next(supply) for name in self.state_names}
        fields = {
            name: flatten_leaves([*itertools.islice(supply, leaves)]) if leaves else next(supply)
            for name, leaves in self.fields.items()
        }
        noise, totals, *prioritized = supply
        if prioritized:
            fields["weight"] = prioritized[0] * fields.get("weight", 1)
        with averaging(self.mean):
            changed, metrics, errors = self.function(dict(state), TransitionBatch(**fields), noise)
        if unknown := [*metrics.keys() - self.metrics, *changed.keys() - state.keys()]:
            raise KeyError(f"the update returned {unknown}, which are not in its metrics or state")

        zero, one = totals.new_zeros(()), totals.new_ones(())
        sums = [metrics[name].detach() if name in metrics else zero for name in self.metrics]
        counts = [one if name in metrics else zero for name in self.metrics]
        added = torch.stack([*sums, *counts, one, zero])
        if self.guarded:
            fine = torch.stack([tensor.isfinite().all() for tensor in changed.values()]).all()
            changed = {name: torch.where(fine, new, state[name]) for name, new in changed.items()}
            added = torch.where(fine, added, torch.stack([*[zero] * 2 * len(sums), one, one]))
        totals.add_(added)
        if prioritized:
            if errors is None:
                raise ValueError("prioritised replay needs the update to return `errors`")
            _, index, exponent, highest, *levels = prioritized
            reassess(index, errors.detach(), exponent, highest, levels)
        # A new value that is an old tensor of the state must be read before that is overwritten.
        # The compiler would drop a plain clone.
        old = [tensor.untyped_storage() for tensor in state.values()]
        kept = {id(storage) for storage in old}
        changed = {
            k: v.maximum(v) if id(v.untyped_storage()) in kept else v for k, v in changed.items()
        }
        for name, tensor in changed.items():
            state[name].copy_(tensor)
        return ()
