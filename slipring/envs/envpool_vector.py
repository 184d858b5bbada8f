"""EnvPool's C++ environments: the `envpool` backend."""

from collections.abc import Mapping
from typing import Any

import envpool
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from slipring.envs.groups.protocol import Step


class EnvPoolVector(VectorEnv):
    """An EnvPool task as a Gymnasium vector.

    EnvPool takes its seed when it is made and not at a reset, so it is made at the reset.
    """

    def __init__(self, task: str, num_envs: int, kwargs: dict[str, Any]) -> None:
        # Collectors are the parallelism, so the pool keeps to one thread.
        self._task, self._options = task, {"num_threads": 1, **kwargs, "num_envs": num_envs}
        spec = envpool.make_spec(task, **self._options)
        if hasattr(spec.config, "use_combined_action"):
            # ViZDoom's buttons are otherwise a Box with no bounds.
            self._options.setdefault("use_combined_action", True)
            spec = envpool.make_spec(task, **self._options)
        if spec.config.batch_size not in (0, num_envs):
            raise ValueError("EnvPool's batch_size is for its asynchronous mode; leave it out")
        if spec.config.max_num_players > 1:
            raise ValueError("this task has several players, and Slipring trains a single agent")
        self.num_envs = num_envs
        self.single_observation_space = spec.gymnasium_observation_space
        self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._pool: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.close_extras()
        self._pool = envpool.make_gymnasium(self._task, **self._options | {"seed": seed})
        self.metadata = self._pool.metadata | self.metadata
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def with_game(self, step: Step, info: Mapping[str, Any]) -> Step:
        """Atari's score and end, whatever `reward_clip` and `episodic_life` make of them."""
        if "lives" not in info or "terminated" not in info:
            return step
        over = (info["terminated"] != 0) | step.truncated
        return step._replace(points=info["reward"], game_over=over & step.over)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        if self._pool is not None:
            self._pool.close()
