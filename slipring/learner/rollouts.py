"""Minibatches from the latest rollout, for an on-policy algorithm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slipring.algorithms import OnPolicyAlgorithm
from slipring.compiling.binding import Arguments
from slipring.data.fields import Source
from slipring.data.observations import network_input
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors
from slipring.learner.compiled_step import CompiledStep
from slipring.learner.replay import Replay, Shard
from slipring.learner.samplers import Sampler
from slipring.learner.update_step import as_batch


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a rollout is trained on."""

    epochs: int
    minibatches: int
    # The rows that stay together, in order. Without a memory it is 1.
    sequence_length: int


class RolloutSampler(Sampler):
    """The sampler that shuffles each rollout into minibatches, once for each epoch.

    A rollout is the rows that came since the last one, but for any from weights that are too old,
    or that a restarted learner has lost. Skipped steps and resets make its size vary a little,
    while minibatches keep theirs: an epoch may repeat a few rows, or leave a few out. Several
    learners each hold all of it, and take their own part of each minibatch.
    """

    def __init__(
        self,
        replay: Replay,
        algorithm: OnPolicyAlgorithm,
        schema: RowSchema,
        passes: Passes,
        shard: Shard,
        batch: Tensor,
        arguments: Arguments,
    ) -> None:
        """`arguments` are the update's state, and the fields and leaves of the rows `batch`."""
        super().__init__(replay, 0, shard, str(batch.device))
        self._algorithm, self._schema, self._passes = algorithm, schema, passes
        self._shard, self._batch, self._updates = shard, batch, passes.epochs * passes.minibatches
        self._state: Tensors = dict(arguments["state"])
        assess = _Assess(algorithm, schema)
        self.steps = [CompiledStep(assess, arguments)]
        self._names = list(assess.named(**arguments))  # type: ignore[arg-type]
        # The number of the first row that no rollout has had.
        self._unused, self._rows = 0, batch[:0]

    def sample(self, number: int, generator: torch.Generator, rows: Tensor) -> bool:
        if number % self._updates == 0:
            self._begin(number)
        if not len(self._rows):
            return False
        if (minibatch := number % self._passes.minibatches) == 0:
            self._shuffle(generator)
        torch.index_select(self._rows, 0, self._order[minibatch], out=rows)
        return True

    def updated(self, number: int) -> None:
        if (number + 1) % self._updates == 0:
            schema = self._schema
            state = schema.columns[schema.fields_from(Source.STATE)[0].name].view(self._rows)
            leaves = schema.layout.leaves
            observations = network_input(leaves, [leaf.view(state) for leaf in leaves])
            self._change(self._algorithm.conclude(self._state, observations))

    def _begin(self, number: int) -> None:
        rows = self._rows = self._fresh_rows(number)
        if len(rows) < len(self._batch):
            self._rows = rows[:0]
            return
        parts = []
        for start in range(0, len(rows), len(self._batch)):
            index = torch.arange(start, start + len(self._batch), device=rows.device) % len(rows)
            torch.index_select(rows, 0, index, out=self._batch)
            parts.append([result.clone() for result in self.steps[0].run()])
        assessed = (torch.cat(values)[: len(rows)] for values in zip(*parts, strict=True))
        views = self._schema.views(rows)
        changed, filled = self._algorithm.prepare(
            self._state, views | dict(zip(self._names, assessed, strict=True))
        )
        for name, values in filled.items():
            views[name].copy_(values)
        self._change(changed)

    def _fresh_rows(self, number: int) -> Tensor:
        """A copy of the rollout's rows, in order of environment and then of time."""
        replay, schema, batch = self._replay, self._schema, self._batch
        first, self._unused = max(replay.first, min(self._unused, replay.written)), replay.written
        rows = batch.new_empty(replay.written - first, batch.shape[1])
        replay.gather(
            torch.arange(first, replay.written, device=rows.device) % replay.capacity, rows
        )
        serial, version = (
            schema.columns[schema.fields_from(source)[0].name].view(rows)
            for source in (Source.SERIAL, Source.VERSION)
        )
        order, oldest = serial.argsort(), number - self._updates * self._algorithm.overlaps
        return rows[order[((version >= oldest) & (version <= number))[order]]]

    def _shuffle(self, generator: torch.Generator) -> None:
        passes, device, shard = self._passes, self._rows.device, self._shard
        length, count = passes.sequence_length, len(self._rows)
        order = torch.rand(-(-count // length), generator=generator, device=device).argsort()
        wanted = passes.minibatches * shard.count * len(self._batch) // length
        starts = order[torch.arange(wanted, device=device) % len(order)] * length
        index = (starts[:, None] + torch.arange(length, device=device)) % count
        self._order = index.view(passes.minibatches, shard.count, -1)[:, shard.rank].unbind()

    def _change(self, changed: Tensors) -> None:
        for name, tensor in changed.items():
            self._state[name].copy_(tensor)

    def snapshot(self) -> Tensors:
        return {"rollout.unused": torch.tensor(self._unused)}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self._unused = int(snapshot["rollout.unused"])


@dataclass(frozen=True)
class _Assess:
    algorithm: OnPolicyAlgorithm
    schema: RowSchema

    def named(
        self, *, state: Tensors, fields: Tensors, leaves: dict[tuple[str, int], Tensor]
    ) -> Tensors:
        return self.algorithm.assess(state, as_batch(self.schema, fields, leaves))

    def __call__(self, **arguments: Any) -> tuple[Tensor, ...]:
        return tuple(self.named(**arguments).values())
