"""Gymnasium's locomotion tasks on MuJoCo's native batch stepper: the `mujoco` backend."""

import inspect
from types import SimpleNamespace
from typing import Any, ClassVar

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from mujoco.batch import Batch

_BLOW_UPS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")
]


class _Locomotion:
    """Pays for speed along x and charges for control.

    Model, options, seeds and resets are those of the Gymnasium task, so the two agree step for
    step. Environments reset in the step that ends them.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    # How many leading coordinates say where on the floor the robot is.
    _floor_axes = 1
    _persistent = False

    def __init__(self, spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> None:
        made = gymnasium.make(spec, disable_env_checker=True, **kwargs)
        template: Any = made.unwrapped
        assert made.spec is not None
        defaults = {k: p.default for k, p in inspect.signature(type(template)).parameters.items()}
        self._options = SimpleNamespace(**defaults | made.spec.kwargs)
        self._limit = made.spec.max_episode_steps or np.inf
        self.num_envs = num_envs
        self.single_observation_space = template.observation_space
        self.single_action_space = template.action_space
        self._model, self._dt = template.model, template.dt
        self._start = template.init_qpos, template.init_qvel
        made.close()
        # Collectors are the parallelism, so the batch keeps to one thread.
        self._batch = Batch(self._model, num_envs, nthread=1, persistent=self._persistent)
        self._qpos, self._qvel = self._batch.bind("qpos"), self._batch.bind("qvel")
        self._steps = np.zeros(num_envs, np.int64)

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        self._generators = [np.random.default_rng(seed + i) for i in range(self.num_envs)]
        self._restart(np.arange(self.num_envs))
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        options, before = self._options, self._x().copy()
        self._batch.ctrl = actions
        self._simulate()
        # MuJoCo answers a blow-up by resetting the simulation, which would pass for a transition.
        if (blown := self._batch.warning[:, _BLOW_UPS, 1].any(1)).any():
            raise FloatingPointError(f"simulation {blown.argmax()} of this group became unstable")
        reward = options.forward_reward_weight * (self._x() - before) / self._dt
        reward -= options.ctrl_cost_weight * np.square(actions).sum(1)
        bonus, terminated = self._judge()
        self._steps += 1
        truncated = self._steps >= self._limit
        observation, info = self._observe(), {}
        if (ended := terminated | truncated).any():
            self._restart(np.flatnonzero(ended))
            observation, info = self._observe(), {"final_obs": observation}
        return observation, reward + bonus, terminated, truncated, info

    def _restart(self, rows: np.ndarray) -> None:
        scale = self._options.reset_noise_scale
        self._batch.reset(rows, stage=int(mujoco.mjtStage.mjSTAGE_NONE))
        for row in rows:
            generator = self._generators[row]
            self._qpos[row] = self._start[0] + generator.uniform(-scale, scale, self._model.nq)
            self._qvel[row] = self._start[1] + self._velocity_noise(generator, scale)
        self._batch.forward(rows)
        self._steps[rows] = 0

    def _velocity_noise(self, generator: np.random.Generator, scale: float) -> np.ndarray:
        return scale * generator.standard_normal(self._model.nv)

    def _simulate(self) -> None:
        self._batch.step(nstep=self._options.frame_skip)

    def _x(self) -> np.ndarray:
        return self._qpos[:, 0]

    def _pose(self) -> np.ndarray:
        hidden = self._options.exclude_current_positions_from_observation
        return self._qpos[:, self._floor_axes * hidden :]

    def _observe(self) -> np.ndarray:
        return np.hstack([self._pose(), self._qvel])

    def _judge(self) -> tuple[np.ndarray | float, np.ndarray]:
        """The task's own reward terms, and where it terminates."""
        return 0.0, np.zeros(self.num_envs, bool)

    def _survival(self, healthy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        options = self._options
        return options.healthy_reward * healthy, ~healthy & bool(options.terminate_when_unhealthy)


class Hopper(_Locomotion):
    def _velocity_noise(self, generator: np.random.Generator, scale: float) -> np.ndarray:
        return generator.uniform(-scale, scale, self._model.nv)

    def _observe(self) -> np.ndarray:
        return np.hstack([self._pose(), self._qvel.clip(-10, 10)])

    def _judge(self) -> tuple[np.ndarray, np.ndarray]:
        options = self._options
        ranges = (
            (self._qpos[:, 1:2], options.healthy_z_range),
            (self._qpos[:, 2:3], options.healthy_angle_range),
            (self._qpos[:, 2:], options.healthy_state_range),
            (self._qvel, options.healthy_state_range),
        )
        inside = [(low < values) & (values < high) for values, (low, high) in ranges]
        return self._survival(np.asarray(np.hstack(inside).all(1)))


class Ant(_Locomotion):
    _floor_axes = 2
    # Contact forces come from a pass that the batch does not run, over each simulation's own data.
    _persistent = True

    def __init__(self, spec: EnvSpec, num_envs: int, kwargs: dict[str, Any]) -> None:
        super().__init__(spec, num_envs, kwargs)
        self._torso = self._batch.bind("xpos")[:, self._model.body(self._options.main_body).id]
        self._data = mujoco.MjData(self._model)
        self._forces = np.zeros((num_envs, self._model.nbody, 6))

    def _restart(self, rows: np.ndarray) -> None:
        super()._restart(rows)
        self._forces[rows] = 0

    def _simulate(self) -> None:
        super()._simulate()
        for row in range(self.num_envs):
            mujoco.mj_rnePostConstraint(self._model, self._batch.get_data(row, self._data))
            self._forces[row] = self._data.cfrc_ext

    def _x(self) -> np.ndarray:
        return self._torso[:, 0]

    def _contacts(self) -> np.ndarray:
        return self._forces.clip(*self._options.contact_force_range).reshape(self.num_envs, -1)

    def _observe(self) -> np.ndarray:
        if not self._options.include_cfrc_ext_in_observation:
            return super()._observe()
        # The first body is the world.
        return np.hstack([super()._observe(), self._contacts()[:, 6:]])

    def _judge(self) -> tuple[np.ndarray, np.ndarray]:
        (low, high), height = self._options.healthy_z_range, self._qpos[:, 2]
        bonus, terminated = self._survival((low <= height) & (height <= high))
        cost = self._options.contact_cost_weight * np.square(self._contacts()).sum(1)
        return bonus - cost, terminated


TASKS = {"HalfCheetah-v5": _Locomotion, "Hopper-v5": Hopper, "Ant-v5": Ant}
