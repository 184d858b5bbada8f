"""Which device holds what, and the copies that follow."""

from dataclasses import dataclass

from slipring.configs.errors import ConfigError
from slipring.configs.schema import KEYS

_KEY = "training.collector_tensor_device"


@dataclass(frozen=True, kw_only=True)
class InferencePlacement:
    """The devices of a run's environments, rings, server and learner, and its copies."""

    # `training.collector_tensor_device` as configured, and the device that it resolves to.
    requested: str
    collector_device: str
    env_device: str
    ring_device: str
    server_device: str
    learner_device: str
    copies: tuple[str, ...]


def resolve_inference_placement(
    *,
    learner_device: str,
    env_device: str = "cpu",
    requested: str | None = None,
    allow_cpu_carrier: bool = False,
) -> InferencePlacement:
    """Place the rings between an environment and a learner. Touches no device."""
    request = KEYS[_KEY].metadata["rule"](_KEY, requested)
    cuda_learner, cuda_env = learner_device.startswith("cuda"), env_device.startswith("cuda")
    if request == "cuda" and not cuda_learner:
        raise ConfigError(_KEY, f"cuda needs a CUDA learner, and this one is on {learner_device}")
    if request == "cpu" and cuda_learner and cuda_env and not allow_cpu_carrier:
        raise ConfigError(
            _KEY,
            "cpu would send a CUDA environment's data through the host and back; use auto, or "
            "set training.allow_cpu_carrier",
        )
    cuda_ring = request == "cuda" or (request == "auto" and cuda_learner and cuda_env)
    ring = learner_device if cuda_ring else "cpu"
    copies = []
    if cuda_env != cuda_ring:
        copies += [
            f"collector: observations and rows {env_device} -> {ring}",
            f"collector: actions {ring} -> {env_device}",
        ]
    if learner_device != ring:
        copies += [
            f"server: observations {ring} -> {learner_device}",
            f"server: actions {learner_device} -> {ring}",
            f"learner: rows {ring} -> {learner_device}",
        ]
    return InferencePlacement(
        requested=request,
        collector_device=ring,
        env_device=env_device,
        ring_device=ring,
        server_device=learner_device,
        learner_device=learner_device,
        copies=tuple(copies),
    )
