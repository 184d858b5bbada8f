"""A configured environment, of which any process can build groups."""

import contextlib
import dataclasses
import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from slipring.configs import ConfigError, EnvConfig
from slipring.configs.curriculum import values_at
from slipring.data.arrays import HOST, Arrays
from slipring.data.layout import ObservationLayout
from slipring.data.stacking import Stacking
from slipring.envs import backends
from slipring.envs.backends import component_task, is_vector, make
from slipring.envs.groups.checked import BadStep, CheckedGroup
from slipring.envs.groups.info_means import InfoMeans
from slipring.envs.groups.protocol import EnvGroup
from slipring.envs.groups.singles import SingleEnvGroup
from slipring.envs.groups.vectors import VectorEnvGroup
from slipring.envs.parameters import set_parameter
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
    # The names that `set_env` may give, before any dot but a component's. None if not known.
    parameters: frozenset[str] | None = None
    # Why its rows cannot be given other goals; None if they can.
    hindsight_obstacle: str | None = None
    stacking: Stacking | None = None
    max_bad_share: float = 0.0

    def for_evaluation(self) -> Self:
        """With `env.eval_kwargs`, and at the end of its curriculum for what those do not set."""
        config, last = self.config, values_at(self.config.curriculum, math.inf)
        config = dataclasses.replace(
            config,
            kwargs=config.kwargs | config.eval_kwargs,
            eval_kwargs={},
            curriculum={k: [[0, v]] for k, v in last.items() if k not in config.eval_kwargs},
        )
        return dataclasses.replace(self, config=config)

    def import_modules(self) -> None:
        backends.import_modules(self.config, self.maker)

    def build(
        self,
        count: int,
        arrays: Arrays = HOST,
        *,
        signals: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
        all_final_info: bool = False,
        first: Any = None,
        first_env: int = 0,
        warn: Callable[[str], None] = print,
        on_bad_step: Callable[[BadStep], None] = lambda _: None,
        inspect_env: Callable[[Any], None] = lambda _: None,
    ) -> CheckedGroup:
        """A group of `count` environments, whose steps have the numbers of `info` in `signals`.

        Each environment gets the `parameters` as they are when it is made or made again; by default
        the curriculum's first. `first` is one that is made already. `inspect_env` is shown the
        first environment, and may refuse it.
        """
        scalars = InfoMeans(
            tuple({*(self.config.log_info or ()), *signals}), all_at_end=all_final_info
        )
        again, layout = partial(self.make, count, warn, parameters), self.layout
        inspect_env(env := again() if first is None else first)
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
            can_rebuild=not starts_only_once(),
            first_env=first_env,
            on_bad_step=on_bad_step,
        )

    @_keeping_signal_handlers()
    def make(
        self,
        count: int,
        warn: Callable[[str], None] = print,
        parameters: Mapping[str, Any] | None = None,
    ) -> Any:
        """One single environment, or a vector of `count`."""
        env = make(self.config, self.maker, count)
        first = values_at(self.config.curriculum, 0) if parameters is None else parameters
        set_parameters([env], first, warn)
        if self.compile and (task := component_task(env)):
            task.compile(warn)
        return env


def set_parameters(
    envs: Sequence[Any], values: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    """A value that an environment refuses is told of, and must not cost the run."""
    for name, value in values.items():
        try:
            for env in envs:
                set_parameter(env, name, value)
        except Exception as error:
            warn(f"The environment's {name} could not be set: {type(error).__name__}: {error}")


def starts_only_once() -> bool:
    return not sys.modules.keys().isdisjoint(_ONE_PER_PROCESS)


def key_of(config: EnvConfig) -> str:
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
        raise ConfigError(key_of(config), cause) from error


def cause_of(error: Exception) -> str:
    """The error, and the line that raised it when that is the user's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    plumbing = ("/gymnasium/", "importlib", "pkgutil", str(Path(__file__).parent.parent))
    ours = any(part in frame.filename for part in plumbing)
    return f"{type(error).__name__}: {error}{'' if ours else f' ({frame.filename}:{frame.lineno})'}"
