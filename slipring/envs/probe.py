"""Building a configured environment once, to learn what a run must know of it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from slipring.configs import ConfigError, EnvConfig
from slipring.configs.curriculum import values_at
from slipring.configs.schema import ObservationConfig
from slipring.data.arrays import HOST, to_numpy
from slipring.data.layout import ACTION_INFO_KEYS, UNAVAILABLE
from slipring.data.stacking import Stacking
from slipring.envs.backends import (
    component_task,
    find_maker,
    is_vector,
    make,
    may_be_simulator,
    with_script_wrappers,
)
from slipring.envs.goals import hindsight_obstacle
from slipring.envs.groups.protocol import OldApiError, unpack_reset
from slipring.envs.groups.vectors import prepare_members
from slipring.envs.parameters import parameter_names, set_parameter
from slipring.envs.source import EnvSource, blaming, key_of, starts_only_once
from slipring.envs.spaces import (
    observation_layout,
    read_actions,
    unreadable_leaves,
    with_action_info,
)
from slipring.envs.wrappers import normalizes_observations
from slipring.ipc import one_off

# The most random steps that are taken to see whether an image is a stack of frames.
TRIAL_STEPS = 300


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The observation and action spaces of one of its environments."""
    prefix = "single_" if is_vector(env) else ""
    return getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")


def probe(config: EnvConfig, algo: ObservationConfig) -> EnvSource:
    """Build one environment to read its spaces. Raises `ConfigError` if it cannot be trained.

    A simulator is built in a process of its own: it may start only once in a process, and would
    hold a GPU's memory for as long as this one lives.
    """
    with blaming(config):
        maker, config = find_maker(config), with_script_wrappers(config)
        look = partial(_look_at, config, algo, maker)
        found = one_off.call(look) if may_be_simulator(config) else look()
    if isinstance(found, ConfigError):
        raise found
    return dataclasses.replace(found, maker=maker)


def _look_at(config: EnvConfig, algo: ObservationConfig, maker: Any) -> EnvSource | ConfigError:
    key = key_of(config)
    try:
        with blaming(config), contextlib.ExitStack() as stack:
            env = make(config, maker, 1)
            if hasattr(env, "close"):
                stack.callback(env.close)
            observed, acted = spaces_of(env)
            layout, actions = observation_layout(observed, algo, key), read_actions(acted, key)
            if not _takes_seed(env):
                raise OldApiError("its reset() takes no seed")
            normalizes = normalizes_observations(env)
            if actions.count:
                layout = with_action_info(layout, actions.count, _action_info_shapes(env), key)
            _try_curriculum(env, config)
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
            source = EnvSource(
                config=config,
                layout=layout,
                actions=actions,
                device=device if device.startswith("cuda") else "cpu",
                components=component_task(env) is not None,
                one_per_process=starts_only_once(),
                ignored=tuple(unreadable_leaves(observed)),
                normalizes=normalizes,
                parameters=parameter_names(env),
                hindsight_obstacle=hindsight_obstacle(env, layout),
            )
            stacking = Stacking.find(layout, _random_steps(source, env))
    except ConfigError as error:
        return error
    return dataclasses.replace(source, stacking=stacking)


def _try_curriculum(env: Any, config: EnvConfig) -> None:
    for name, value in values_at(config.curriculum, 0).items():
        try:
            set_parameter(env, name, value)
        except Exception as error:
            raise ConfigError(f"env.curriculum.{name}", str(error)) from error


def _random_steps(source: EnvSource, env: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Packed observations before and after steps. A fault ends them, for training to report."""
    uniform, actions = HOST.sampler("uniform", np.random.default_rng(0)), source.actions
    mask = source.layout.action_info_column(UNAVAILABLE)
    with contextlib.suppress(Exception):
        group = source.build(1, first=env)
        observations = group.reset(0)
        for _ in range(TRIAL_STEPS):
            before = observations.copy()
            drawn = actions.random(uniform, 1, mask.view(before) if mask else None)
            step = group.step(actions.mapping()(drawn))
            observations = step.observation
            if not step.beginning.any():
                yield before, step.outcome


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)


def _action_info_shapes(env: Any) -> dict[str, tuple[int, ...]]:
    prepare_members(env, {})
    info = unpack_reset(env.reset(seed=0))[1]
    values = {key: info[key] for key in ACTION_INFO_KEYS.values() if key in info}
    return {k: np.shape(to_numpy(v[0] if is_vector(env) else v)) for k, v in values.items()}
