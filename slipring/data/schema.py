"""The packed row that ingress slots, the replay and checkpoints all share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from slipring.data.fields import FIELDS, OBSERVATION
from slipring.data.layout import Column, ObservationLayout, pack_columns, packed_bytes


@dataclass(frozen=True, kw_only=True)
class RowSchema:
    """A row is bytes: the packed observations, then the other declared fields.

    Rows of bytes make ingesting one copy and sampling one gather, whatever the fields are.
    """

    layout: ObservationLayout
    action_size: int
    fields: tuple[str, ...]
    # The size of `bootstrap_mask`.
    heads: int = 1

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Each field's place. An observation is one uint8 column, split up by `layout`."""
        width = self.layout.nbytes
        observed = [name for name in self.fields if FIELDS[name]["dtype"] == OBSERVATION]
        blocks = pack_columns({(name,): ((width,), "uint8") for name in observed})
        columns = {block.name: block for block in blocks}
        for name in self.fields:
            if within := FIELDS[name]["within"]:
                offer = self.layout.action_info_column(within[1])
                assert offer is not None
                offset = columns[within[0]].offset + offer.offset
                columns[name] = dataclasses.replace(offer, path=(name,), offset=offset)
        sizes = {"d": self.action_size, "K": self.heads}
        rest = pack_columns(
            {
                (name,): (tuple(sizes[dim] for dim in FIELDS[name]["dims"]), FIELDS[name]["dtype"])
                for name in self.fields
                if name not in columns
            },
            start=width * len(observed),
        )
        return columns | {column.name: column for column in rest}

    @cached_property
    def nbytes(self) -> int:
        return packed_bytes([*self.columns.values(), *self.layout.leaves])

    def views(self, rows: Any) -> dict[str, Any]:
        """A view of each field in `rows`, a uint8 array or tensor of `[..., nbytes]`."""
        return {name: column.view(rows) for name, column in self.columns.items()}

    def unpack(self, rows: Any, observation: Callable[[list[Any]], Any]) -> dict[str, Any]:
        """Like `views`, with each observation made from its leaves' views by `observation`."""
        return {
            name: observation([leaf.view(view) for leaf in self.layout.leaves])
            if FIELDS[name]["dtype"] == OBSERVATION
            else view
            for name, view in self.views(rows).items()
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            layout=ObservationLayout.from_json(stored["layout"]),
            action_size=stored["action_size"],
            fields=tuple(stored["fields"]),
            heads=stored["heads"],
        )
