"""Finding a configured environment, looking at its spaces, and building groups of it."""

import importlib
import inspect
import pkgutil
import traceback
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.vector.utils import CloudpickleWrapper

from slipring.configs import AlgoConfig, ConfigError, EnvConfig
from slipring.data.layout import ObservationLayout
from slipring.envs.protocol import EnvGroup
from slipring.envs.singles import Singles
from slipring.envs.spaces import action_bounds, observation_layout
from slipring.envs.vectors import Vector
from slipring.policies.actions import ActionBounds


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    """A recipe for environments that can be sent to another process."""

    config: EnvConfig
    # An id's spec travels whole, so that one registered in a notebook exists in a collector too.
    spec: CloudpickleWrapper | None
    layout: ObservationLayout
    bounds: ActionBounds
    device: str

    def build(self, count: int) -> EnvGroup:
        env = _make(self.config, self.spec, count)
        if _is_vector(env):
            return Vector(env, self.layout, tensors=self.config.backend == "tensor")
        others = [_make(self.config, self.spec, count) for _ in range(count - 1)]
        return Singles([env, *others], self.layout)


def probe(config: EnvConfig, algo: AlgoConfig) -> EnvSource:
    """Build one environment to read its spaces. Raises `ConfigError` if it cannot be trained."""
    key = "env.id" if config.id else "env.factory"
    try:
        spec = CloudpickleWrapper(_find_spec(config.id)) if config.id else None
        env = _make(config, spec, 1)
        try:
            prefix = "single_" if _is_vector(env) else ""
            observations = getattr(env, f"{prefix}observation_space")
            actions = getattr(env, f"{prefix}action_space")
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
        finally:
            if hasattr(env, "close"):
                env.close()
    except Exception as error:
        raise ConfigError(
            key, f"cannot build {config.id or config.factory}: {_cause(error)}"
        ) from error
    return EnvSource(
        config=config,
        spec=spec,
        layout=observation_layout(observations, algo, key),
        bounds=action_bounds(actions, key),
        device=device if device.startswith("cuda") else "cpu",
    )


def _cause(error: Exception) -> str:
    """The error, and the line that raised it when that is the user's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    plumbing = ("gymnasium", "importlib", "pkgutil", "slipring/envs")
    where = (
        "" if any(p in frame.filename for p in plumbing) else f" ({frame.filename}:{frame.lineno})"
    )
    return f"{type(error).__name__}: {error}{where}"


def _import_for(env_id: str) -> str:
    """Import the module of "module:Id", and return the id."""
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    return name


def _find_spec(env_id: str) -> Any:
    """The registered spec. An id without a version means the latest."""
    namespace, name, version = registration.parse_env_id(_import_for(env_id))
    if version is None:
        version = registration.find_highest_version(namespace, name)
    return gymnasium.spec(registration.get_env_id(namespace, name, version))


def _is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs")


def _make(config: EnvConfig, wrapped: Any, count: int) -> Any:
    """One single environment, or a vector of `count`."""
    env: Any
    if config.id:
        _import_for(config.id)
        spec = wrapped.fn
        if spec.entry_point is not None:
            env = gymnasium.make(spec, **{"disable_env_checker": True, **config.kwargs})
        else:
            env = gymnasium.make_vec(spec, num_envs=count, **config.kwargs)
    else:
        factory = pkgutil.resolve_name(str(config.factory))
        parameters = inspect.signature(factory).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        offered = {"num_envs": count, "device": config.device}
        taken = {name: value for name, value in offered.items() if takes_any or name in parameters}
        env = factory(**taken | config.kwargs)
    if _is_vector(env) and env.num_envs != count:
        raise ValueError(f"asked for num_envs={count}, it made {env.num_envs} environments")
    return env
