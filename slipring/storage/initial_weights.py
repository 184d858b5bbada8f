"""The weights and normalisers that a new run takes from another: `training.init_from`."""

from collections.abc import Callable
from pathlib import Path

import torch

from slipring.algorithms import Algorithm, Network
from slipring.algorithms.reward_normalizer import PEAK
from slipring.configs import ConfigError
from slipring.data.layout import ObservationLayout
from slipring.data.tensors import Tensors
from slipring.storage import checkpoints

_KEY = "training.init_from"
# What may stand before a network's name, in the name of a tensor that goes with it.
_ROLES = ("target", "fixed", "adam", "m", "v", "step", "gain", "epsilon")


def initial_weights(run_dir: Path, algorithm: Algorithm, warn: Callable[[str], None]) -> Tensors:
    """The tensors of that run's latest checkpoint that fit `algorithm`'s state.

    A network is taken whole, with its target and optimiser, or not at all. Raises `ConfigError` if
    one that acts does not fit. Any other is named to `warn`, and left out.
    """
    try:
        found = next(checkpoints.with_state(checkpoints.readable(run_dir, warn), warn), None)
    except (checkpoints.CheckpointError, OSError) as error:
        raise ConfigError(_KEY, str(error)) from None
    if found is None:
        raise ConfigError(_KEY, str(checkpoints.none_usable(run_dir)))
    (checkpoint, theirs), ours = found, algorithm.initial_state(torch.Generator())
    acting, misfits, refused = algorithm.policy_weights(ours).keys(), {}, False
    for network in algorithm.every_network():
        acts = not acting.isdisjoint(network.own(ours))
        cause = _other_tensors(network, ours, theirs) or _other_meaning(algorithm, checkpoint, acts)
        if cause:
            misfits[network.name], refused = cause, refused or acts
    words = [f"the {name} network does not fit: {cause}" for name, cause in misfits.items()]
    if refused:
        raise ConfigError(_KEY, f"from {run_dir}, {'; '.join(words)}")
    for sentence in words:
        warn(f"From {run_dir}, {sentence}. It starts untrained.")
    # The rewards may be smaller here, and this would never fall.
    ours.pop(PEAK, None)
    return {
        name: theirs[name]
        for name, tensor in ours.items()
        if name in theirs and theirs[name].shape == tensor.shape and _owner(name) not in misfits
    }


def _owner(name: str) -> str:
    return next((part for part in name.split(".") if part not in _ROLES), "").removesuffix("_input")


def _other_tensors(network: Network, ours: Tensors, theirs: Tensors) -> str | None:
    here, there = ({k: [*v.shape] for k, v in network.own(s).items()} for s in (ours, theirs))
    for name in {**here, **there}:
        if (new := here.get(name, "missing")) != (old := there.get(name, "missing")):
            hint = " (see algo.normalize_observations)" * (_owner(name) + "_input" in name)
            return f"{name} is {old} there and {new} here{hint * ('missing' in (old, new))}"
    return None


def _other_meaning(algorithm: Algorithm, other: checkpoints.Checkpoint, acts: bool) -> str | None:
    """Why tensors of the same shapes would compute something else."""

    def seen(layout: ObservationLayout) -> list[str]:
        return [layout.leaves[index].name for index in (layout.actor if acts else layout.critic)]

    if (old := other.config.algo.activation) != (new := algorithm.config.activation):
        return f"algo.activation is {old} there and {new} here"
    there, here = seen(other.schema.layout), seen(algorithm.layout)
    if there != here and sorted(there) == sorted(here):
        return f"it reads {', '.join(there)} there and {', '.join(here)} here"
    if (other.actions.size, other.actions.count) != (
        algorithm.actions.size,
        algorithm.actions.count,
    ):
        return "the action space has another size or kind"
    return None
