"""The packed row that ingress slots, the replay and checkpoints all share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from slipring.data.fields import ACTIONS, OBSERVED, REWARD, RowField, Source
from slipring.data.layout import Column, ObservationLayout, pack_columns, packed_bytes

_HOMES = {Source.STATE_INFO: Source.STATE, Source.NEXT_STATE_INFO: Source.NEXT_STATE}


@dataclass(frozen=True, kw_only=True)
class RowSchema:
    """The layout of a replay row in bytes: the packed observations, then the other fields.

    Rows of bytes make ingesting one copy and sampling one gather, whatever the fields are.
    """

    layout: ObservationLayout
    action_size: int
    fields: tuple[RowField, ...]

    def fields_from(self, *sources: Source) -> list[RowField]:
        return [field for field in self.fields if field.source in sources]

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The keys that every step's `info` must have, since a field sums them."""
        sums = self.fields_from(Source.WINDOW_SUM, Source.EPISODE_SUM, Source.RUNNING_SUM)
        return tuple(sorted({field.key for field in sums} - {REWARD}))

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Each field's place. An observation is one uint8 column, split up by `layout`."""
        width, observed = self.layout.nbytes, self.fields_from(*OBSERVED)
        blocks = pack_columns({(field.name,): ((width,), "uint8") for field in observed})
        columns = {block.name: block for block in blocks}
        for field in self.fields_from(*_HOMES):
            # Action info is packed with its observation, so it takes no bytes of its own.
            home, column = (
                self.fields_from(_HOMES[field.source])[0],
                self.layout.action_info_column(field.key),
            )
            assert column is not None
            offset = columns[home.name].offset + column.offset
            columns[field.name] = dataclasses.replace(column, path=(field.name,), offset=offset)
        specs: dict[tuple[str, ...], Any] = {
            (f.name,): ((self.action_size,) if f.source in ACTIONS else f.shape, f.dtype)
            for f in self.fields
            if f.name not in columns
        }
        rest = pack_columns(specs, start=width * len(observed))
        return columns | {column.name: column for column in rest}

    @cached_property
    def nbytes(self) -> int:
        return packed_bytes([*self.columns.values(), *self.layout.leaves])

    def views(self, rows: Any) -> dict[str, Any]:
        """A view of each field in `rows`, a uint8 array or tensor of `[..., nbytes]`."""
        return {name: column.view(rows) for name, column in self.columns.items()}

    def unpack(self, rows: Any, observation: Callable[[list[Any]], Any]) -> dict[str, Any]:
        """Like `views`, with each observation made from its leaves' views by `observation`."""
        views = self.views(rows)
        return views | {
            field.name: observation([leaf.view(views[field.name]) for leaf in self.layout.leaves])
            for field in self.fields_from(*OBSERVED)
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            layout=ObservationLayout.from_json(stored["layout"]),
            action_size=stored["action_size"],
            fields=tuple(
                RowField(**field | {"source": Source(field["source"]), "shape": (*field["shape"],)})
                for field in stored["fields"]
            ),
        )
