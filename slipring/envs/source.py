"""Looking at a configured environment once, and building groups of it in any process."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from gymnasium.vector.utils import CloudpickleWrapper

from slipring.configs import AlgoConfig, ConfigError, EnvConfig
from slipring.data.layout import ObservationLayout
from slipring.envs.backends import find_maker, is_vector, make
from slipring.envs.protocol import EnvGroup
from slipring.envs.singles import Singles
from slipring.envs.spaces import action_bounds, observation_layout
from slipring.envs.vectors import Vector
from slipring.policies.actions import ActionBounds


@dataclass(frozen=True, kw_only=True)
class EnvSource:
    config: EnvConfig
    # The spec or factory, wrapped so that one defined in a script or notebook travels by value.
    maker: CloudpickleWrapper
    layout: ObservationLayout
    bounds: ActionBounds
    device: str

    def build(self, count: int) -> EnvGroup:
        env = make(self.config, self.maker.fn, count)
        if is_vector(env):
            return Vector(env, self.layout, tensors=self.config.backend == "tensor")
        others = [make(self.config, self.maker.fn, count) for _ in range(count - 1)]
        return Singles([env, *others], self.layout)


def probe(config: EnvConfig, algo: AlgoConfig) -> EnvSource:
    """Build one environment to read its spaces. Raises `ConfigError` if it cannot be trained."""
    key = "env.id" if config.id else "env.factory"
    try:
        maker = find_maker(config)
        env = make(config, maker, 1)
        try:
            prefix = "single_" if is_vector(env) else ""
            observations = getattr(env, f"{prefix}observation_space")
            actions = getattr(env, f"{prefix}action_space")
            device = str(getattr(getattr(env, "unwrapped", env), "device", "cpu"))
        finally:
            if hasattr(env, "close"):
                env.close()
    except ConfigError:
        raise
    except Exception as error:
        name = config.id or config.factory
        raise ConfigError(key, f"cannot build {name}: {_cause(error)}") from error
    return EnvSource(
        config=config,
        maker=CloudpickleWrapper(maker),
        layout=observation_layout(observations, algo, key),
        bounds=action_bounds(actions, key),
        device=device if device.startswith("cuda") else "cpu",
    )


def _cause(error: Exception) -> str:
    """The error, and the line that raised it when that is the user's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    plumbing = ("/gymnasium/", "importlib", "pkgutil", str(Path(__file__).parent))
    ours = any(part in frame.filename for part in plumbing)
    return f"{type(error).__name__}: {error}{'' if ours else f' ({frame.filename}:{frame.lineno})'}"
