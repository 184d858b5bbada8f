"""Single Gymnasium environments, stepped in turn as one group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slipring.data.layout import ObservationLayout
from slipring.envs.packed import PackedObservations
from slipring.envs.protocol import COST, MissingCostError, Step, frame_rate_of
from slipring.envs.scalars import LOG, Scalars


class Singles:
    """Packs each observation as it comes, so an environment may reuse its buffer."""

    def __init__(
        self, envs: Sequence[Any], layout: ObservationLayout, scalars: Scalars, *, cost: bool
    ) -> None:
        self._envs, self.scalars, self.frame_rate = envs, scalars, frame_rate_of(envs[0])
        self._outcome = PackedObservations(layout, len(envs))
        self._fresh = PackedObservations(layout, len(envs))
        self._reward = np.zeros(len(envs))
        self._cost = np.zeros(len(envs)) if cost else None
        self._terminated, self._truncated = np.zeros((2, len(envs)), bool)
        self._reads_info = bool(cost or layout.offers or scalars.keys)

    def reset(self, seed: int) -> np.ndarray:
        for index in range(len(self._envs)):
            self._restart(index, seed=seed + index)
        return self._fresh.bytes

    def _restart(self, index: int, **seed: int) -> None:
        observation, info = self._envs[index].reset(**seed)
        self._fresh.put(index, observation)
        self._fresh.put_offers(index, info)

    def step(self, actions: np.ndarray) -> Step:
        put, rewards = self._outcome.put, self._reward
        self._terminated[:] = self._truncated[:] = False
        ended = []
        for index, env in enumerate(self._envs):
            observation, reward, terminated, truncated, info = env.step(actions[index])
            put(index, observation)
            # A slice takes the one-element array that many environments give as a reward.
            rewards[index : index + 1] = reward
            if self._reads_info or (info and LOG in info):
                self._read(index, info, terminated)
            if terminated or truncated:
                self._terminated[index], self._truncated[index] = bool(terminated), bool(truncated)
                ended.append(index)
        following = outcome = self._outcome.bytes
        if ended:
            following = self._fresh.bytes
            following[:] = outcome
            for index in ended:
                self._restart(index)
        return Step(outcome, rewards, self._terminated, self._truncated, following, cost=self._cost)

    def _read(self, index: int, info: dict[str, Any], terminated: bool) -> None:
        self.scalars.read(info)
        # Nothing is chosen in a terminal state, so it need offer nothing.
        if not terminated or self._outcome.has_offers(info):
            self._outcome.put_offers(index, info)
        if self._cost is not None:
            if COST not in info:
                raise MissingCostError
            self._cost[index : index + 1] = info[COST]

    def render(self) -> Any:
        return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            env.close()
