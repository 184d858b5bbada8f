"""Batches of sequences from the replay, for an algorithm with a memory."""

import torch
from torch import Tensor

from slipring.data.fields import SERIAL_BITS, Source
from slipring.data.schema import RowSchema
from slipring.learner.replay import Replay, Shard
from slipring.learner.samplers import Sampler


class SequenceSampler(Sampler):
    """The sampler that draws a row uniformly, with the rows of its environment that came before.

    Each row is stored once, with a link to the one before it. Where the replay holds no earlier
    row, the oldest is repeated. The rows' serials show where a sequence is broken.
    """

    def __init__(
        self, replay: Replay, schema: RowSchema, sequences: int, shard: Shard, device: str
    ) -> None:
        super().__init__(replay, sequences, shard, device)
        self._serial = schema.columns[schema.fields_from(Source.SERIAL)[0].name]
        # For each place in the replay, the number of the row before. For each environment that a
        # serial can name, the number of its latest row.
        self._before = torch.zeros(replay.capacity, dtype=torch.int64, device=device)
        self._latest = torch.full([2 ** (63 - SERIAL_BITS) + 1], -1, device=device)

    def added(self, rows: Tensor) -> None:
        replay, device = self._replay, self._before.device
        if len(rows := rows[-replay.capacity :]):
            envs, order = (self._serial.view(rows).to(device) >> SERIAL_BITS).sort(stable=True)
            numbers = order + (replay.written - len(rows))
            same = torch.cat([envs[:1] < 0, envs[1:] == envs[:-1]])
            before = torch.where(same, numbers.roll(1), self._latest[envs])
            self._before[numbers % replay.capacity] = before
            # All but each environment's last row go to a spare entry.
            self._latest[torch.where(same.roll(-1), -1, envs)] = numbers

    def sample(self, number: int, generator: torch.Generator, rows: Tensor) -> bool:
        replay = self._replay
        self._draws.random_(generator=generator)
        numbers = [self._own_draws % len(replay) + replay.first]
        for _ in range(len(rows) // len(self._own_draws) - 1):
            before = self._before[numbers[-1] % replay.capacity]
            numbers.append(torch.where(before < replay.first, numbers[-1], before))
        replay.gather(torch.stack(numbers[::-1], 1).flatten() % replay.capacity, rows)
        return True
