"""Looking at a configured environment once, and building groups of it in any process."""

import contextlib
import dataclasses
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slipring.configs import AlgoConfig, ConfigError, EnvConfig
from slipring.data.arrays import HOST, Arrays, to_numpy
from slipring.data.layout import OFFER_KEYS, ObservationLayout
from slipring.envs.backends import component_task, find_maker, is_vector, make, may_be_simulator
from slipring.envs.protocol import COST, EnvGroup
from slipring.envs.scalars import Scalars
from slipring.envs.singles import Singles
from slipring.envs.spaces import observation_layout, read_actions, with_offers
from slipring.envs.vectors import Vector
from slipring.ipc import one_off
from slipring.ipc.linux import STOP_SIGNALS
from slipring.policies.actions import ActionChoices, Actions

# The packages of simulators that start only once in a process.
_ONE_PER_PROCESS = ("isaacsim", "isaaclab")


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Isaac Sim installs handlers that exit at once, which would lose what a drain saves."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if callable(handler):
                    signal.signal(number, handler)


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    config: EnvConfig
    # As `find_maker` gives it.
    maker: Any = None
    layout: ObservationLayout
    actions: Actions
    device: str
    # Whether it is built from components, and whether those may be compiled.
    components: bool = False
    compile: bool = False
    # Whether its simulator allows no second instance in a process.
    one_per_process: bool = False

    @_keeping_signal_handlers()
    def build(
        self,
        count: int,
        arrays: Arrays = HOST,
        *,
        cost: bool = False,
        warn: Callable[[str], None] = print,
    ) -> EnvGroup:
        env = make(self.config, self.maker, count)
        scalars = Scalars(tuple({*(self.config.log_info or ()), *[COST] * cost}))
        if self.compile and (task := component_task(env)):
            task.compile(warn)
        if is_vector(env):
            tensors = self.config.backend == "tensor"
            return Vector(env, self.layout, scalars, arrays, tensors=tensors, cost=cost)
        others = [make(self.config, self.maker, count) for _ in range(count - 1)]
        return Singles([env, *others], self.layout, scalars, cost=cost)


def probe(config: EnvConfig, algo: AlgoConfig) -> EnvSource:
    """Build one environment to read its spaces. Raises `ConfigError` if it cannot be trained.

    A simulator is built in a process of its own: it may start only once in a process, and would
    hold a GPU's memory for as long as this one lives.
    """
    with _blaming(config):
        maker = find_maker(config)
        look = partial(_look_at, config, algo, maker)
        found = one_off.call(look) if may_be_simulator(config) else look()
    if isinstance(found, ConfigError):
        raise found
    return dataclasses.replace(found, maker=maker)


def _look_at(config: EnvConfig, algo: AlgoConfig, maker: Any) -> EnvSource | ConfigError:
    key = _key_of(config)
    try:
        with _blaming(config), contextlib.ExitStack() as stack:
            env = make(config, maker, 1)
            if hasattr(env, "close"):
                stack.callback(env.close)
            prefix = "single_" if is_vector(env) else ""
            layout = observation_layout(getattr(env, f"{prefix}observation_space"), algo, key)
            actions = read_actions(getattr(env, f"{prefix}action_space"), key)
            if isinstance(actions, ActionChoices):
                layout = with_offers(layout, actions.count, _offered_shapes(env), key)
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
    except ConfigError as error:
        return error
    return EnvSource(
        config=config,
        layout=layout,
        actions=actions,
        device=device if device.startswith("cuda") else "cpu",
        components=component_task(env) is not None,
        one_per_process=not sys.modules.keys().isdisjoint(_ONE_PER_PROCESS),
    )


def _key_of(config: EnvConfig) -> str:
    return "env.id" if config.id else "env.factory"


@contextlib.contextmanager
def _blaming(config: EnvConfig) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        cause = f"cannot build {config.id or config.factory}: {cause_of(error)}"
        raise ConfigError(_key_of(config), cause) from error


def _offered_shapes(env: Any) -> dict[str, tuple[int, ...]]:
    info = env.reset(seed=0)[1]
    values = {key: info[key] for key in OFFER_KEYS.values() if key in info}
    return {k: np.shape(to_numpy(v[0] if is_vector(env) else v)) for k, v in values.items()}


def cause_of(error: Exception) -> str:
    """The error, and the line that raised it when that is the user's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    plumbing = ("/gymnasium/", "importlib", "pkgutil", str(Path(__file__).parent.parent))
    ours = any(part in frame.filename for part in plumbing)
    return f"{type(error).__name__}: {error}{'' if ours else f' ({frame.filename}:{frame.lineno})'}"
