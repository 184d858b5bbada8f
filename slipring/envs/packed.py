"""A buffer of packed observations, filled from an environment's own arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slipring.data.arrays import HOST, Arrays
from slipring.data.layout import OFFER_KEYS, UNAVAILABLE, ObservationLayout


class PackedObservations:
    def __init__(self, layout: ObservationLayout, count: int, arrays: Arrays = HOST) -> None:
        self.bytes = arrays.zeros((count, layout.nbytes), "uint8")
        self._adopt = arrays.adopt
        self._views = [(leaf, leaf.view(self.bytes)) for leaf in layout.leaves]
        self._offers = [(offer, offer.view(self.bytes)) for offer in layout.offers]

    def put(self, rows: int | slice, observation: Any) -> None:
        """Store one environment's observation, or with a slice those of a batch."""
        for leaf, view in self._views:
            value = self._adopt(leaf.pick(observation))
            expected = leaf.shape if isinstance(rows, int) else view.shape
            if value.shape != expected:
                raise _wrong_shape(f"observation {leaf.name!r}", value, expected)
            view[rows] = value

    def has_offers(self, info: Any) -> bool:
        """Whether `info` holds all that `put_offers` needs."""
        return all(
            isinstance(info, Mapping) and OFFER_KEYS[o.name] in info for o, _ in self._offers
        )

    def put_offers(self, rows: int | slice, info: Mapping[str, Any]) -> None:
        """Store the action mask and features that go with those observations."""
        for offer, view in self._offers:
            key = OFFER_KEYS[offer.name]
            if key not in info:
                raise ValueError(f"info[{key!r}] came with the first reset, and is missing now")
            value = info[key]
            if getattr(value, "dtype", None) == object:  # noqa: E721
                # Gymnasium's vectors gather lists so, with None where there was none.
                value = np.array([np.zeros(offer.shape) if v is None else v for v in value])
            value = self._adopt(value)
            expected = offer.shape if isinstance(rows, int) else view.shape
            if value.shape != expected:
                raise _wrong_shape(f"info[{key!r}]", value, expected)
            view[rows] = value == 0 if offer.name == UNAVAILABLE else value


def _wrong_shape(name: str, value: Any, expected: tuple[int, ...]) -> ValueError:
    # Assignment would broadcast it in silence.
    return ValueError(
        f"{name} has shape {tuple(value.shape)}, but its space and num_envs say {tuple(expected)}"
    )
