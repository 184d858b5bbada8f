"""Target networks: slow copies of trained tensors, named `target.{name}`."""

from collections.abc import Mapping

from torch import Tensor

from slipring.data.tensors import Tensors

_PREFIX = "target."


def initial_targets(state: Mapping[str, Tensor], network: str) -> Tensors:
    """The first targets of a network: copies of its tensors."""
    return {_PREFIX + k: v.clone() for k, v in state.items() if k.startswith(f"{network}.")}


def with_targets(state: Tensors) -> Tensors:
    """`state` with each target in its original's place, so that any network runs as its target."""
    return state | {k.removeprefix(_PREFIX): v for k, v in state.items() if k.startswith(_PREFIX)}


def follow(state: Mapping[str, Tensor], changed: Mapping[str, Tensor]) -> Tensors:
    """Polyak averaging: the targets of the `changed` tensors, moved towards them by `tau`."""
    return {
        _PREFIX + name: old + state["tau"] * (new - old)
        for name, new in changed.items()
        if (old := state.get(_PREFIX + name)) is not None
    }
