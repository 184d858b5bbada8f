"""Single Gymnasium environments, stepped in turn as one group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slipring.data.layout import ObservationLayout
from slipring.envs.packed import PackedObservations
from slipring.envs.protocol import Step


class Singles:
    """Packs each observation as it comes, so an environment may reuse its buffer."""

    def __init__(self, envs: Sequence[Any], layout: ObservationLayout) -> None:
        self._envs = envs
        self._outcome = PackedObservations(layout, len(envs))
        self._fresh = PackedObservations(layout, len(envs))
        self._reward = np.zeros(len(envs))
        self._terminated, self._truncated = np.zeros((2, len(envs)), bool)

    def reset(self, seed: int) -> np.ndarray:
        for index, env in enumerate(self._envs):
            self._fresh.put(index, env.reset(seed=seed + index)[0])
        return self._fresh.bytes

    def step(self, actions: np.ndarray) -> Step:
        put, rewards = self._outcome.put, self._reward
        self._terminated[:] = self._truncated[:] = False
        ended = []
        for index, env in enumerate(self._envs):
            observation, reward, terminated, truncated, _ = env.step(actions[index])
            put(index, observation)
            # A slice takes the one-element array that many environments give as a reward.
            rewards[index : index + 1] = reward
            if terminated or truncated:
                self._terminated[index], self._truncated[index] = bool(terminated), bool(truncated)
                ended.append(index)
        following = outcome = self._outcome.bytes
        if ended:
            following = self._fresh.bytes
            following[:] = outcome
            for index in ended:
                self._fresh.put(index, self._envs[index].reset()[0])
        return Step(outcome, rewards, self._terminated, self._truncated, following)

    def close(self) -> None:
        for env in self._envs:
            env.close()
