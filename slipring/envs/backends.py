"""From an `env` config to the environment that it names."""

import dataclasses
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from slipring.configs import ConfigError, EnvConfig

_EXTRAS = ("envpool", "mujoco")


def find_maker(config: EnvConfig) -> Any:
    """The id's Gymnasium spec, or a factory in the user's script; None for what a name finds."""
    if config.backend in _EXTRAS:
        if config.id is None:
            raise ConfigError("env.backend", f"{config.backend} needs env.id, not env.factory")
        if importlib.util.find_spec(config.backend) is None:
            extra = f"install Slipring with its [{config.backend}] extra"
            raise ConfigError("env.backend", f"{config.backend} is not installed; {extra}")
    if config.id is None:
        return _factory(config) if str(config.factory).startswith("__main__") else None
    if config.backend == "envpool":
        return None
    namespace, name, version = registration.parse_env_id(_import_for(config.id))
    if version is None:
        version = registration.find_highest_version(namespace, name)
    spec = gymnasium.spec(registration.get_env_id(namespace, name, version))
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # Workers do not import the user's script, so they need the object and not its name.
        return dataclasses.replace(spec, entry_point=pkgutil.resolve_name(spec.entry_point))
    return spec


def _factory(config: EnvConfig) -> Any:
    return pkgutil.resolve_name(str(config.factory))


def may_be_simulator(config: EnvConfig) -> bool:
    """Whether it comes from a factory of vectors. Imports that only if the keys do not tell."""
    return config.factory is not None and (
        config.backend == "tensor"
        or config.device != "cpu"
        or "num_envs" in inspect.signature(_factory(config)).parameters
    )


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs")


def component_task(env: Any) -> Any:
    """The `ComponentEnv` that `env` is or wraps, if any."""
    module, inner = sys.modules.get("slipring.mdp.env"), getattr(env, "unwrapped", env)
    return inner if module and isinstance(inner, module.ComponentEnv) else None


def make(config: EnvConfig, maker: Any, count: int) -> Any:
    """One single environment, or a vector of `count`."""
    env = (_from_id if config.id else _from_factory)(config, maker, count)
    if is_vector(env) and env.num_envs != count:
        raise ValueError(f"asked for num_envs={count}, it made {env.num_envs} environments")
    if config.components:
        if not (task := component_task(env)):
            raise ConfigError("env.components", "this environment is not built from components")
        task.override(config.components)
    return env


def _import_for(env_id: str) -> str:
    """Import the module of "module:Id", and return the id."""
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    return name


def _from_id(config: EnvConfig, spec: EnvSpec | None, count: int) -> Any:
    name = _import_for(str(config.id))
    if spec is None:
        from slipring.envs.pool import Pool

        return Pool(name, count, config.kwargs)
    if config.backend == "gymnasium":
        if spec.entry_point is None:
            return gymnasium.make_vec(spec, num_envs=count, **config.kwargs)
        return gymnasium.make(spec, **{"disable_env_checker": True, **config.kwargs})
    tasks = importlib.import_module(f"slipring.envs.{config.backend}_tasks").TASKS
    if spec.id not in tasks:
        raise ConfigError("env.id", f"the {config.backend} backend has only {', '.join(tasks)}")
    where = {"device": config.device} if config.backend == "tensor" else {}
    return tasks[spec.id](spec, count, config.kwargs, **where)


def _from_factory(config: EnvConfig, factory: Any, count: int) -> Any:
    factory = factory or _factory(config)
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    offered = {"num_envs": count, "device": config.device}
    taken = {name: value for name, value in offered.items() if takes_any or name in parameters}
    return factory(**taken | config.kwargs)
