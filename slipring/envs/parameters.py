"""An environment's parameters, which a curriculum or `set_env` changes while it runs.

A name is a component's constant, as `jerk.weight`; or else the method `set_NAME` or the attribute
of the outermost wrapper, environment or simulator that has one. Dots lead into an attribute.
"""

import copy
import inspect
from collections.abc import MutableMapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from slipring.envs.backends import component_task
from slipring.envs.wrappers import holders_of, owns

_SETTER = "set_"


def parameter_names(env: Any) -> frozenset[str] | None:
    """Its components' constants and its attributes. None if they are in other processes."""
    inner, task = getattr(env, "unwrapped", env), component_task(env)
    if isinstance(inner, AsyncVectorEnv):
        return None
    holders = [
        *holders_of(env),
        *(holders_of(inner.envs[0]) if isinstance(inner, SyncVectorEnv) else ()),
    ]
    names = {name for holder in holders for name in dir(holder)}
    names |= {name.removeprefix(_SETTER) for name in names}
    return frozenset(names | (task.constants().keys() if task else set()))


def set_parameter(env: Any, name: str, value: Any) -> None:
    """Raises `LookupError` if it has no such parameter, and whatever a setter raises."""
    inner, task = getattr(env, "unwrapped", env), component_task(env)
    if task and name in task.constants():
        task.set_constant(name, value)
        return
    first, *rest = name.split(".")
    for holder in holders_of(env):
        if owns(holder, _SETTER + name):
            getattr(holder, _SETTER + name)(copy.deepcopy(value))
            return
        if owns(holder, first):
            _assign(holder, [first, *rest], value)
            return
    if isinstance(inner, SyncVectorEnv):
        for member in inner.envs:
            set_parameter(member, name, value)
    elif isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", _SETTER + name)):
        inner.call(_SETTER + name, value)
    elif isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        inner.set_attr(name, [value] * inner.num_envs)
    else:
        raise LookupError(no_such_parameter(name))


def no_such_parameter(name: str) -> str:
    return (
        f"the environment has no attribute {name!r}, no method {_SETTER}{name}, and no such "
        "constant of a component"
    )


def _assign(holder: Any, path: list[str], value: Any) -> None:
    keyed, (name, *rest) = isinstance(holder, MutableMapping), path
    old = holder[name] if keyed else getattr(holder, name)
    if rest:
        _assign(old, rest, value)
    elif hasattr(old, "new_tensor"):
        # In place, since compiled or captured code may hold its address.
        old.copy_(old.new_tensor(value))
    elif inspect.ismethod(old):
        raise TypeError(f"{name} is a method")
    else:
        is_array = isinstance(old, np.ndarray)
        new = np.full(old.shape, value, old.dtype) if is_array else copy.deepcopy(value)
        (type(holder).__setitem__ if keyed else setattr)(holder, name, new)
