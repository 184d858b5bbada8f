"""The packed rows that ask the inference server for an action, and that answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from slipring.data.layout import Column, ObservationLayout, pack_columns, packed_bytes


@dataclass(frozen=True, kw_only=True)
class RequestSchema:
    """A request's layout: the actor's leaves in their own types, action info, noise and carry."""

    layout: ObservationLayout
    # Standard normal values: first those drawn for every step, then those kept for an episode.
    step_noise: int
    episode_noise: int
    carry_size: int
    # The most steps for which a draw of the step noise is kept.
    noise_hold: int = 1

    @property
    def noise_size(self) -> int:
        return self.step_noise + self.episode_noise

    @cached_property
    def leaves(self) -> tuple[Column, ...]:
        """The leaves of a packed observation that the actor sees."""
        return tuple(self.layout.leaves[index] for index in self.layout.actor)

    @cached_property
    def sources(self) -> tuple[Column, ...]:
        """What a request takes from a packed observation."""
        return (*self.leaves, *self.layout.action_info)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """Where each of `sources` goes, and last one column of the noise and then the carry."""
        specs = [(column.shape, column.dtype) for column in self.sources]
        specs.append(((self.noise_size + self.carry_size,), "float32"))
        return pack_columns({(str(index),): spec for index, spec in enumerate(specs)})

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.columns)


@dataclass(frozen=True, kw_only=True)
class AnswerSchema:
    """An answer's layout in float32 values: the action, each served extra, and the next carry."""

    action_size: int
    # The shape of each extra, for one row.
    extras: dict[str, tuple[int, ...]]
    carry_size: int

    @property
    def width(self) -> int:
        return self.action_size + sum(map(math.prod, self.extras.values())) + self.carry_size

    def split(self, answers: Any) -> tuple[Any, dict[str, Any], Any]:
        """The actions, extras and carry in `answers`, an array or tensor of `[N, width]`."""
        start, extras = self.action_size, {}
        for name, shape in self.extras.items():
            stop = start + math.prod(shape)
            extras[name], start = answers[:, start:stop].reshape(-1, *shape), stop
        return answers[:, : self.action_size], extras, answers[:, start:]
