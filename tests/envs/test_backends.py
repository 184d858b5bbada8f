"""The batched backends against Gymnasium's own tasks."""

import gymnasium
import numpy as np
import pytest
import torch

from slipring import ConfigError, launch, load_replay
from slipring.configs import AlgoConfig, EnvConfig
from slipring.envs import mujoco_tasks, tensor_tasks
from slipring.envs.probe import probe
from tests.runs import config


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        ("HalfCheetah-v5", {}),
        ("HalfCheetah-v5", {"ctrl_cost_weight": 2, "frame_skip": 2}),
        ("Hopper-v5", {}),
        ("Hopper-v5", {"terminate_when_unhealthy": False}),
        ("Ant-v5", {}),
        ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": "torso"}),
        ("Ant-v5", {"exclude_current_positions_from_observation": False}),
    ],
)
def test_mujoco_tasks_match_gymnasium_step_for_step_through_resets(task, kwargs):
    kwargs = kwargs | {"max_episode_steps": 60}
    sources = [
        probe(EnvConfig(id=task, backend=backend, kwargs=kwargs), AlgoConfig())
        for backend in ("mujoco", "gymnasium")
    ]
    ours, theirs = (source.build(4) for source in sources)
    assert sources[0].layout == sources[1].layout and (ours.reset(7) == theirs.reset(7)).all()
    generator, ended = np.random.default_rng(0), 0
    for _ in range(200):
        actions = sources[0].actions.mapping()(
            generator.uniform(-1, 1, (4, sources[0].actions.size))
        )
        step, expected = ours.step(actions), theirs.step(actions)
        for field in ("outcome", "observation", "terminated", "truncated"):
            np.testing.assert_array_equal(getattr(step, field), getattr(expected, field), field)
        np.testing.assert_allclose(step.reward, expected.reward, atol=1e-6)
        ended += (step.terminated | step.truncated).sum()
    assert ended >= 12


def test_a_simulation_that_blows_up_is_not_finite_and_not_a_silent_reset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = mujoco_tasks.hopper(gymnasium.spec("Hopper-v5"), 3, {})
    env.reset(seed=0)
    env.simulator.physics.qvel[2] = np.nan
    rewards = env.step(torch.zeros(3, 3))[1]
    assert rewards.isnan().tolist() == [False, False, True]
    assert env.step(torch.zeros(3, 3))[1].isfinite().all()


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"g": 3.7}),
        ("CartPole-v1", {}),
        ("CartPole-v1", {"sutton_barto_reward": True}),
    ],
)
def test_tensor_tasks_take_the_same_step_as_gymnasium_from_the_same_state(task, kwargs):
    kwargs = kwargs | {"max_episode_steps": 40}
    ours = tensor_tasks.TASKS[task](gymnasium.spec(task), 3, kwargs, "cpu")
    theirs = [gymnasium.make(task, **kwargs) for _ in range(3)]
    ours.reset(seed=0)
    ours.single_action_space.seed(0)
    ended = [True] * 3
    for _ in range(200):
        for env, state, restart in zip(theirs, ours.simulator.context.state, ended, strict=True):
            if restart:
                env.reset()
                assert (state.abs() <= ours.simulator.reach).all()
            env.unwrapped.state = state.double().numpy()
        actions = np.stack([ours.single_action_space.sample() for _ in theirs])
        observation, *signals, info = ours.step(torch.from_numpy(actions))
        expected = zip(
            *(env.step(a)[:4] for env, a in zip(theirs, actions, strict=True)), strict=True
        )
        for value, wanted in zip(
            [info.get("final_obs", observation), *signals], expected, strict=True
        ):
            np.testing.assert_allclose(value, np.array(wanted), atol=1e-5)
        ended = signals[1] | signals[2]


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("backend", ["tensor", "envpool"])
def test_a_backend_gives_pendulums_rows(run_dir, backend):
    env = {"id": "Pendulum-v1", "backend": backend, "kwargs": {"max_episode_steps": 10}}
    launch(config(run_dir, "tasks:Echo", num_collectors=2) | {"env": env})
    batch, reference = load_replay(run_dir), gymnasium.make("Pendulum-v1").unwrapped
    assert 16 <= batch.truncated.sum() <= 20 and not batch.done.any()
    assert len(batch.state.unique(dim=0)) == len(batch), "no two environments share a seed"
    for row in map(batch.__getitem__, range(len(batch))):
        reference.state = np.array([row.state[1].atan2(row.state[0]), row.state[2]])
        observation, reward, *_ = reference.step(2 * row.action.numpy())
        np.testing.assert_allclose([*observation, reward], [*row.next_state, row.reward], atol=1e-4)


def test_the_mujoco_backend_trains(run_dir):
    env = {"id": "Hopper-v5", "backend": "mujoco"}
    assert launch(config(run_dir, "tasks:Echo") | {"env": env})["updates"] == 40
    assert load_replay(run_dir).done.any()


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"id": "Pendulum-v1", "backend": "mujoco"}, "has only HalfCheetah-v5, Hopper-v5, Ant-v5"),
        ({"id": "Hopper-v5", "backend": "mujoco", "kwargs": {"speed": 1}}, "speed"),
        ({"id": "Nothing-v1", "backend": "envpool"}, "Nothing-v1"),
        ({"factory": "a:b", "backend": "envpool"}, "env.backend: envpool needs env.id"),
    ],
)
def test_what_a_backend_lacks_is_refused(run_dir, env, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir) | {"env": env})
