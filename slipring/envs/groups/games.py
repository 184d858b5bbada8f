"""The game's own score, where wrappers clip or scale its rewards or end an episode with each life.

The game is what `RecordEpisodeStatistics` or SB3's `Monitor` sees, or failing those what
`NormalizeReward` does.
"""

from collections.abc import Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from slipring.envs.groups.protocol import Step
from slipring.envs.wrappers import StepResult, Wrapper, layers, wrapper_attribute

_RECORDER, _NORMALIZER = "episode_returns", "return_rms"


def _innermost(env: Any, *attributes: str) -> Any:
    found = [w for w in layers(env) if not vars(w).keys().isdisjoint(attributes)]
    return found[-1] if found else None


class GameTap(Wrapper):
    """A wrapper beneath a single environment's others, which counts what the game itself pays."""

    _points, _last_points, _was_reset = 0.0, 0.0, False

    @classmethod
    def install(cls, env: Any) -> Self | None:
        if (wrapper := _innermost(env, _RECORDER, _NORMALIZER)) is None:
            return None
        tap = wrapper.env = cls(wrapper.env)
        return tap

    def reset(self, **keys: Any) -> tuple[Any, dict[str, Any]]:
        if not self._was_reset:
            self._last_points = self._points
        self._points, self._was_reset = 0.0, True
        return self.env.reset(**keys)

    def step(self, action: Any) -> StepResult:
        result: StepResult = self.env.step(action)
        self._points = self._points + result[1]
        return result

    def take(self) -> tuple[Any, bool]:
        """The game's points since the last call, and whether it has given way to a new game."""
        if self._was_reset:
            self._was_reset = False
            return self._last_points, True
        points, self._points = self._points, 0.0
        return points, False


class RecordedGames:
    """A vector's game scores, from the `info["episode"]` that its wrappers record."""

    def __init__(self, env: Any) -> None:
        self._paid = np.zeros(env.num_envs)
        self.has_lives = wrapper_attribute(env, "lives") is not None

    @classmethod
    def install(cls, env: Any) -> Self | None:
        if wrapper_attribute(env, _RECORDER) is None:
            inner = getattr(env, "unwrapped", env)
            members = [env, *(inner.envs if isinstance(inner, SyncVectorEnv) else ())]
            normalizers = [w for member in members if (w := _innermost(member, _NORMALIZER))]
            if not normalizers:
                return None
            for wrapper in normalizers[-env.num_envs :]:
                kinds = gymnasium.wrappers
                kinds = kinds.vector if isinstance(wrapper, VectorWrapper) else kinds
                wrapper.env = kinds.RecordEpisodeStatistics(wrapper.env)
        return cls(env)

    def forget(self, which: np.ndarray) -> None:
        self._paid[which] = 0

    def read(self, step: Step, info: Mapping[str, Any], final: Mapping[str, Any]) -> Step:
        """Each step scores its reward, and a game's last step makes up the difference."""
        self.has_lives |= "lives" in info
        points = step.reward.copy()
        over = step.truncated | (step.terminated & (not self.has_lives))
        self._paid += points
        for source in (final, info):
            if "_episode" in source:
                recorded = source["_episode"] & (step.terminated | step.truncated)
                points[recorded] += (np.ravel(source["episode"]["r"]) - self._paid)[recorded]
                over |= recorded
                break
        self._paid[over] = 0
        return step._replace(points=points, game_over=over)
