"""Looking at a configured environment once, and building groups of it in any process."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slipring.configs import AlgoConfig, ConfigError, EnvConfig
from slipring.data.arrays import HOST, Arrays, to_numpy
from slipring.data.layout import OFFER_KEYS, ObservationLayout
from slipring.envs.backends import component_task, find_maker, is_vector, make
from slipring.envs.protocol import COST, EnvGroup
from slipring.envs.scalars import Scalars
from slipring.envs.singles import Singles
from slipring.envs.spaces import observation_layout, read_actions, with_offers
from slipring.envs.vectors import Vector
from slipring.policies.actions import ActionChoices, Actions


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    config: EnvConfig
    # The spec or the factory.
    maker: Any
    layout: ObservationLayout
    actions: Actions
    device: str
    # Whether it is built from components, and whether those may be compiled.
    components: bool = False
    compile: bool = False

    def build(self, count: int, arrays: Arrays = HOST, *, cost: bool = False) -> EnvGroup:
        env = make(self.config, self.maker, count)
        scalars = Scalars(tuple({*(self.config.log_info or ()), *[COST] * cost}))
        if self.compile and (task := component_task(env)):
            task.compile()
        if is_vector(env):
            tensors = self.config.backend == "tensor"
            return Vector(env, self.layout, scalars, arrays, tensors=tensors, cost=cost)
        others = [make(self.config, self.maker, count) for _ in range(count - 1)]
        return Singles([env, *others], self.layout, scalars, cost=cost)


def probe(config: EnvConfig, algo: AlgoConfig, *, compile: bool = False) -> EnvSource:
    """Build one environment to read its spaces. Raises `ConfigError` if it cannot be trained."""
    key = "env.id" if config.id else "env.factory"
    try:
        maker = find_maker(config)
        env = make(config, maker, 1)
        try:
            prefix = "single_" if is_vector(env) else ""
            layout = observation_layout(getattr(env, f"{prefix}observation_space"), algo, key)
            actions = read_actions(getattr(env, f"{prefix}action_space"), key)
            if isinstance(actions, ActionChoices):
                layout = with_offers(layout, actions.count, _offered_shapes(env), key)
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
        finally:
            if hasattr(env, "close"):
                env.close()
    except ConfigError:
        raise
    except Exception as error:
        name = config.id or config.factory
        raise ConfigError(key, f"cannot build {name}: {cause_of(error)}") from error
    return EnvSource(
        config=config,
        maker=maker,
        layout=layout,
        actions=actions,
        device=device if device.startswith("cuda") else "cpu",
        components=component_task(env) is not None,
        compile=compile,
    )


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
