"""Looking at a configured environment once, and building groups of it in any process."""

import contextlib
import dataclasses
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slipring.configs import ConfigError, EnvConfig
from slipring.configs.schema import ObservationConfig
from slipring.data.arrays import HOST, Arrays, to_numpy
from slipring.data.layout import ACTION_INFO_KEYS, ObservationLayout
from slipring.envs import backends
from slipring.envs.backends import component_task, find_maker, is_vector, make, may_be_simulator
from slipring.envs.groups.checked import BadStep, CheckedGroup
from slipring.envs.groups.info_means import InfoMeans
from slipring.envs.groups.protocol import EnvGroup, OldApiError, unpack_reset
from slipring.envs.groups.singles import SingleEnvGroup
from slipring.envs.groups.vectors import VectorEnvGroup, prepare_members
from slipring.envs.spaces import (
    observation_layout,
    read_actions,
    unreadable_leaves,
    with_action_info,
)
from slipring.envs.wrappers import normalizes_observations
from slipring.ipc import one_off
from slipring.ipc.linux import STOP_SIGNALS
from slipring.policies.actions import ActionSpec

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
    """A configured environment with its layout and actions, which any process can build."""

    config: EnvConfig
    # As `find_maker` gives it.
    maker: Any = None
    layout: ObservationLayout
    actions: ActionSpec
    device: str
    # Whether it is built from components, and whether those may be compiled.
    components: bool = False
    compile: bool = False
    # Whether its simulator allows no second instance in a process.
    one_per_process: bool = False
    # Leaves of the observation that no network could read.
    ignored: tuple[str, ...] = ()
    # Whether a wrapper scales observations by statistics of its own.
    normalizes: bool = False
    max_bad_share: float = 0.0

    def import_modules(self) -> None:
        backends.import_modules(self.config, self.maker)

    def build(
        self,
        count: int,
        arrays: Arrays = HOST,
        *,
        signals: Sequence[str] = (),
        first_env: int = 0,
        warn: Callable[[str], None] = print,
        on_bad_step: Callable[[BadStep], None] = lambda _: None,
        inspect_env: Callable[[Any], None] = lambda _: None,
    ) -> CheckedGroup:
        """A group of `count` environments, whose steps have the numbers of `info` in `signals`.

        `inspect_env` is shown the first environment, and may refuse it.
        """
        scalars = InfoMeans(tuple({*(self.config.log_info or ()), *signals}))
        again, layout = partial(self._make, count, warn), self.layout
        inspect_env(env := again())
        group: EnvGroup
        if is_vector(env):
            tensors = self.config.backend == "tensor"
            group = VectorEnvGroup(
                env, again, layout, scalars, arrays, tensors=tensors, signals=signals
            )
        else:
            envs = [env, *(again() for _ in range(count - 1))]
            group = SingleEnvGroup(envs, again, layout, scalars, signals=signals)
        return CheckedGroup(
            group,
            count,
            layout,
            self.actions,
            arrays,
            signals=signals,
            max_bad_share=self.max_bad_share,
            can_rebuild=not _starts_only_once(),
            first_env=first_env,
            on_bad_step=on_bad_step,
        )

    @_keeping_signal_handlers()
    def _make(self, count: int, warn: Callable[[str], None]) -> Any:
        env = make(self.config, self.maker, count)
        if self.compile and (task := component_task(env)):
            task.compile(warn)
        return env


def _starts_only_once() -> bool:
    return not sys.modules.keys().isdisjoint(_ONE_PER_PROCESS)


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
        maker = find_maker(config)
        look = partial(_look_at, config, algo, maker)
        found = one_off.call(look) if may_be_simulator(config) else look()
    if isinstance(found, ConfigError):
        raise found
    return dataclasses.replace(found, maker=maker)


def _look_at(config: EnvConfig, algo: ObservationConfig, maker: Any) -> EnvSource | ConfigError:
    key = _key_of(config)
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
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
    except ConfigError as error:
        return error
    return EnvSource(
        config=config,
        layout=layout,
        actions=actions,
        device=device if device.startswith("cuda") else "cpu",
        components=component_task(env) is not None,
        one_per_process=_starts_only_once(),
        ignored=tuple(unreadable_leaves(observed)),
        normalizes=normalizes,
    )


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)


def _key_of(config: EnvConfig) -> str:
    return "env.id" if config.id else "env.factory"


@contextlib.contextmanager
def blaming(config: EnvConfig) -> Iterator[None]:
    """Turn an error in building the environment into a `ConfigError`."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        cause = f"cannot build {config.id or config.factory}: {cause_of(error)}"
        raise ConfigError(_key_of(config), cause) from error


def _action_info_shapes(env: Any) -> dict[str, tuple[int, ...]]:
    prepare_members(env, {})
    info = unpack_reset(env.reset(seed=0))[1]
    values = {key: info[key] for key in ACTION_INFO_KEYS.values() if key in info}
    return {k: np.shape(to_numpy(v[0] if is_vector(env) else v)) for k, v in values.items()}


def cause_of(error: Exception) -> str:
    """The error, and the line that raised it when that is the user's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    plumbing = ("/gymnasium/", "importlib", "pkgutil", str(Path(__file__).parent.parent))
    ours = any(part in frame.filename for part in plumbing)
    return f"{type(error).__name__}: {error}{'' if ours else f' ({frame.filename}:{frame.lineno})'}"
