"""Made-up values for packed rows, on which code can be tried before there are any real ones."""

from collections.abc import Iterable

import numpy as np

from slipring.data.fields import ACTIONS, OBSERVED, Source
from slipring.data.layout import Column
from slipring.data.schema import RowSchema


def fill_randomly(
    rows: np.ndarray, columns: Iterable[Column], generator: np.random.Generator
) -> None:
    """Fill `columns` of packed `rows` with made-up values.

    Floats in [0, 1), any byte, a quarter of flags set, any class, and other integers 1.
    """
    for column in columns:
        view = column.view(rows)
        if column.classes:
            low, count = np.transpose(column.classes)
            view[:] = generator.integers(low, low + count, (len(rows), len(low))).reshape(
                view.shape
            )
        elif column.dtype == "uint8":
            view[:] = generator.integers(0, 256, view.shape, np.uint8)
        elif column.dtype == "bool":
            view[:] = generator.random(view.shape) < 0.25
        else:
            view[:] = generator.random(view.shape) if view.dtype.kind == "f" else 1


def example_rows(
    schema: RowSchema, actions: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """`[N, bytes]` replay rows, which take the `[N, d]` `actions`."""
    rows = np.zeros((len(actions), schema.nbytes), np.uint8)
    parts = (*schema.layout.leaves, *schema.layout.action_info)
    for field in schema.fields:
        column = schema.columns[field.name]
        if field.source in OBSERVED:
            fill_randomly(column.view(rows), parts, generator)
        elif field.source is Source.SERIAL:
            column.view(rows)[:] = generator.choice([1, 2], len(rows), p=[0.9, 0.1]).cumsum()
        elif field.source in ACTIONS:
            column.view(rows)[:] = generator.permutation(actions)
        else:
            fill_randomly(rows, [column], generator)
    return rows
