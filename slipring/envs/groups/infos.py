"""Reading a vector's `info`, in the forms that Gymnasium's versions and other libraries give it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slipring.data.arrays import Array, Arrays
from slipring.envs.groups.protocol import SUCCESS_KEYS

# As Gymnasium 1 and 0.29 name it.
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


def final_observation(info: Mapping[str, Any]) -> Any:
    """The last observations of the episodes that ended, or None."""
    return next((info[key] for key in _FINAL_OBSERVATION_KEYS if key in info), None)


def final_info(info: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `info` of the steps that ended an episode, as arrays by key."""
    final = info.get("final_info")
    if final is None:
        return {}
    return final if isinstance(final, Mapping) else _gather(final)


def _gather(infos: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """One `info` for each environment, or None, as Gymnasium 1 would have batched them."""
    gathered: dict[str, Any] = {}
    for key in {key for info in infos for key in info or ()}:
        values = [(info or {}).get(key) for info in infos]
        if (sample := next((value for value in values if value is not None), None)) is None:
            continue
        if isinstance(sample, Mapping):
            gathered[key] = _gather(values)
        elif all(value is None or np.shape(value) == np.shape(sample) for value in values):
            blank = np.zeros_like(sample)
            gathered[key] = np.array([blank if value is None else value for value in values])
        gathered[f"_{key}"] = np.array([value is not None for value in values])
    return gathered


def info_of(
    info: Mapping[str, Any], final: Mapping[str, Any], ended: Array, index: int
) -> dict[str, Any]:
    """One environment's part of a step's `info`."""

    def own(batch: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: own(value) if isinstance(value, Mapping) else value[index]
            for key, value in batch.items()
            if isinstance(value, Mapping) or getattr(value, "shape", ())[:1] == (len(ended),)
        }

    return own(info) | (own(final) if ended[index] else {})


def successes(count: int, arrays: Arrays, *infos: Mapping[str, Any]) -> Array | None:
    """`[count]` flags, from the first of `infos` that has one for each environment."""
    for info in infos:
        for key in SUCCESS_KEYS:
            value: Any = info.get(key)
            if tuple(getattr(value, "shape", ())) in ((count,), (count, 1)):
                if getattr(value, "dtype", None) == object:  # noqa: E721
                    value = np.array([bool(item) for item in value])
                return arrays.adopt(value).reshape(count) != 0
    return None
