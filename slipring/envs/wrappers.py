"""Looking into the Gymnasium wrappers around an environment, and those that Slipring adds."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from slipring.data.layout import ACTION_INFO_KEYS, UNAVAILABLE

Wrapper = gymnasium.Wrapper[Any, Any, Any, Any]
StepResult = tuple[Any, Any, bool, bool, dict[str, Any]]


def layers(env: Any) -> Iterator[Any]:
    """The wrappers around `env`, outermost first."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def holders_of(env: Any) -> Iterator[Any]:
    """Its wrappers, outermost first, then the environment itself and any simulator in it."""
    inner = getattr(env, "unwrapped", env)
    yield from (env, *layers(env), inner)
    if owns(inner, "simulator"):
        yield inner.simulator


def owns(holder: Any, name: str) -> bool:
    """Whether an attribute is its own, and not one that it forwards."""
    return inspect.getattr_static(holder, name, owns) is not owns


def wrapper_attribute(env: Any, name: str) -> Any:
    """The value that a wrapper of `env`, or of the first environment in it, has. Else None.

    Wrappers are known by their attributes, which the copies in SB3 and CleanRL share.
    """
    for wrapper in layers(env):
        if name in vars(wrapper):
            return vars(wrapper)[name]
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv):
        return wrapper_attribute(inner.envs[0], name)
    if isinstance(inner, AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return inner.get_attr(name)[0]
    return None


def normalizes_observations(env: Any) -> bool:
    """Whether a `NormalizeObservation` around `env` keeps running statistics."""
    has_statistics = wrapper_attribute(env, "obs_rms") is not None
    return has_statistics and wrapper_attribute(env, "_update_running_mean") is not False


class MaskInInfo(Wrapper):
    """A wrapper that puts `action_masks()`, as sb3-contrib's MaskablePPO calls it, into `info`."""

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {ACTION_INFO_KEYS[UNAVAILABLE]: self.env.get_wrapper_attr("action_masks")(), **info}

    def reset(self, **keys: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**keys)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._with_mask(info)


def with_mask_in_info(env: Any) -> Any:
    """`env`, in a `MaskInInfo` if it has `action_masks()`."""
    masks = isinstance(env, gymnasium.Env) and env.has_wrapper_attr("action_masks")
    return MaskInInfo(env) if masks and callable(env.get_wrapper_attr("action_masks")) else env


class VectorMember(Wrapper):
    """One environment of a `SyncVectorEnv`, which keeps its errors and last observations apart.

    An error would else leave the others half stepped. And the vector keeps `final_obs` by
    reference, which a reset may overwrite.
    """

    def __init__(self, env: Any, index: int, errors: dict[int, Exception]) -> None:
        super().__init__(env)
        self._index, self._errors = index, errors

    def reset(self, **keys: Any) -> tuple[Any, dict[str, Any]]:
        self._first = self.env.reset(**keys)
        return self._first

    def step(self, action: Any) -> StepResult:
        try:
            result = self.env.step(action)
        except Exception as error:
            self._errors[self._index] = error
            return self._first[0], 0.0, False, False, self._first[1]
        if result[2] or result[3]:
            return copy.deepcopy(result[0]), *result[1:]
        return result


class PartialReset(dict[str, Any]):
    """The options of a vector's reset with a mask, which its wrappers still find afterwards.

    Gymnasium's vectors pop the mask, and `RecordEpisodeStatistics` then clears every return.
    """

    def __init__(self, mask: Any) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *([self._mask] if key == "reset_mask" else default))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
