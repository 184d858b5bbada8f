"""The packed row that asks the inference server for one action."""

from dataclasses import dataclass
from functools import cached_property

from slipring.data.layout import Column, ObservationLayout, pack_columns, packed_bytes


@dataclass(frozen=True, kw_only=True)
class RequestSchema:
    """The actor's leaves in their own types, the state's offers, and exploration noise."""

    layout: ObservationLayout
    # Standard normal values: first those drawn for every step, then those kept for an episode.
    step_noise: int
    episode_noise: int

    @cached_property
    def sources(self) -> tuple[Column, ...]:
        """What a request takes from a packed observation."""
        return (
            *(self.layout.leaves[index] for index in self.layout.actor),
            *self.layout.action_info,
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """Where each of `sources` goes, and last the noise."""
        specs = [(column.shape, column.dtype) for column in self.sources]
        specs.append(((self.step_noise + self.episode_noise,), "float32"))
        return pack_columns({(str(index),): spec for index, spec in enumerate(specs)})

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.columns)
