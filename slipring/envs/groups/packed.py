"""A buffer of packed observations, filled from an environment's own arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slipring.data.arrays import HOST, Arrays
from slipring.data.layout import (
    ACTION_INFO_KEYS,
    UNAVAILABLE,
    Column,
    ObservationLayout,
    convert_action_info,
)
from slipring.envs.groups.protocol import ProtocolError


class PackedObservations:
    """A `[count, bytes]` buffer of observations and their action info, which it owns."""

    def __init__(self, layout: ObservationLayout, count: int, arrays: Arrays = HOST) -> None:
        self.bytes = arrays.zeros((count, layout.nbytes), "uint8")
        self._adopt = arrays.adopt
        self._views = [
            (leaf, leaf.view(self.bytes), not leaf.dtype.startswith("float"))
            for leaf in layout.leaves
        ]
        action_info = {
            column.name: (column, column.view(self.bytes)) for column in layout.action_info
        }
        self._mask = None
        if layout.mask_leaf is not None:
            self._mask = action_info.pop(UNAVAILABLE)[1], self._views[layout.mask_leaf][1]
        self._action_info = list(action_info.values())

    def put(self, rows: int | slice, observation: Any) -> None:
        """Store one environment's observation, or with a slice those of a batch."""
        for leaf, view, whole in self._views:
            value = self._adopt(leaf.pick(observation))
            expected = leaf.shape if isinstance(rows, int) else view.shape
            if value.shape != expected:
                raise _wrong_shape(f"observation {leaf.name!r}", value, expected)
            if whole and value.dtype != view.dtype:
                _cast(leaf, view, rows, value)
            else:
                view[rows] = value
        if self._mask:
            self._mask[0][rows] = convert_action_info(UNAVAILABLE, self._mask[1][rows])

    def has_action_info(self, info: Any) -> bool:
        """Whether `info` holds all that `put_action_info` needs."""
        return all(
            isinstance(info, Mapping) and ACTION_INFO_KEYS[o.name] in info
            for o, _ in self._action_info
        )

    def put_action_info(self, rows: int | slice, info: Mapping[str, Any]) -> None:
        """Store the action mask and features that go with those observations."""
        for column, view in self._action_info:
            key = ACTION_INFO_KEYS[column.name]
            if key not in info:
                raise ProtocolError(f"info[{key!r}] came with the first reset, and is missing now")
            value = info[key]
            if getattr(value, "dtype", None) == object:  # noqa: E721
                # Gymnasium's vectors gather lists so, with None where there was none.
                value = np.array([np.zeros(column.shape) if v is None else v for v in value])
            value = self._adopt(value)
            expected = column.shape if isinstance(rows, int) else view.shape
            if value.shape != expected:
                raise _wrong_shape(f"info[{key!r}]", value, expected)
            view[rows] = convert_action_info(column.name, value)


def _cast(leaf: Column, view: Any, rows: int | slice, value: Any) -> None:
    with np.errstate(invalid="ignore"):
        view[rows] = value
    if (changed := view[rows] != value).any():
        raise ProtocolError(
            f"observation {leaf.name!r} has the value {value[changed].ravel()[0].item()!r}, which "
            f"its space's {leaf.dtype} cannot hold; declare the space with the type that it gives"
        )


def _wrong_shape(name: str, value: Any, expected: tuple[int, ...]) -> ProtocolError:
    # Assignment would broadcast it in silence.
    return ProtocolError(
        f"{name} has shape {tuple(value.shape)}, but its space and num_envs say {tuple(expected)}"
    )
