"""From an `env` config to the environment that it names."""

import copy
import dataclasses
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from slipring.configs import ConfigError, EnvConfig
from slipring.configs.objects import Factory, is_plain
from slipring.envs.groups.protocol import ProtocolError
from slipring.envs.wrappers import with_mask_in_info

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
        by_value = isinstance(config.factory, Factory) or str(config.factory).startswith("__main__")
        return _factory(config) if by_value else None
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
    return _named(config.factory or "")


def _named(name: str) -> Any:
    return name.function if isinstance(name, Factory) else pkgutil.resolve_name(name)


def import_modules(config: EnvConfig, maker: Any) -> None:
    """Import what building the environment is known to need."""
    if config.id:
        _import_for(config.id)
        if maker and isinstance(maker.entry_point, str):
            registration.load_env_creator(maker.entry_point)
    elif maker is None:
        _factory(config)


def takes_keyword(config: EnvConfig, maker: Any, name: str) -> bool:
    """Whether the environment can be built with the keyword `name`."""
    parameters = {} if config.id else inspect.signature(maker or _factory(config)).parameters
    return bool(config.id) or name in parameters or _takes_any(parameters)


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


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
    config = dataclasses.replace(config, kwargs=_own_copy(config.kwargs))
    env = (_from_id if config.id else _from_factory)(config, maker, count)
    if is_vector(env) and env.num_envs != count:
        raise ProtocolError(f"asked for num_envs={count}, it made {env.num_envs} environments")
    if config.components:
        if not (task := component_task(env)):
            raise ConfigError("env.components", "this environment is not built from components")
        task.override(config.components)
    for wrapper in config.wrappers:
        env = _wrap(env, *next(iter(wrapper.items())))
    return with_mask_in_info(env)


def _own_copy(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """An environment may change what it is given."""
    return {name: copy.deepcopy(v) if is_plain(v) else v for name, v in keywords.items()}


def _wrap(env: Any, name: str, keywords: Mapping[str, Any]) -> Any:
    try:
        kind = _named(name)
        if is_vector(env) and isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper):
            raise TypeError(
                "it wraps a single environment, and this is a vector; see gymnasium.wrappers.vector"
            )
        if (wrapped := kind(env, **_own_copy(keywords))) is None:
            raise TypeError("it returned None, and not the wrapped environment")
    except Exception as error:
        raise ConfigError("env.wrappers", f"{name}: {type(error).__name__}: {error}") from error
    return wrapped


def with_script_wrappers(config: EnvConfig) -> EnvConfig:
    """`config` with the wrappers of the user's script by value, since workers do not import it."""

    def by_value(name: str) -> str:
        if isinstance(name, Factory) or not name.startswith("__main__"):
            return name
        factory = Factory(name)
        factory.function = pkgutil.resolve_name(name)
        return factory

    wrappers = [{by_value(name): keys for name, keys in each.items()} for each in config.wrappers]
    return dataclasses.replace(config, wrappers=wrappers)


def _import_for(env_id: str) -> str:
    """Import the module of "module:Id", and return the id."""
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    return name


def _from_id(config: EnvConfig, spec: EnvSpec | None, count: int) -> Any:
    name = _import_for(str(config.id))
    if spec is None:
        from slipring.envs.envpool_vector import EnvPoolVector

        return EnvPoolVector(name, count, config.kwargs)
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
    offered = {"num_envs": count, "device": config.device}
    keys = {name: value for name, value in offered.items() if name in parameters} | config.kwargs
    unnamed = [name for name in offered if name not in keys and _takes_any(parameters)]
    try:
        env = factory(**keys)
    except (TypeError, KeyError) as error:
        if lacking := [name for name in unnamed if f"'{name}'" in str(error)]:
            raise _unnamed(lacking[0]) from error
        raise
    if hasattr(env, "step_async") and not isinstance(env, gymnasium.vector.VectorEnv):
        raise ProtocolError(
            "this is a Stable-Baselines3 VecEnv; have the factory return one of the Gymnasium "
            "environments in it, and set algo.num_envs"
        )
    if "num_envs" in unnamed and is_vector(env):
        raise _unnamed("num_envs")
    if "device" in unnamed and config.device != "cpu":
        raise _unnamed("device")
    return env


def _unnamed(name: str) -> ConfigError:
    cause = f"it is given {name} only by name, not through **kwargs; add a parameter `{name}`"
    return ConfigError("env.factory", cause)
