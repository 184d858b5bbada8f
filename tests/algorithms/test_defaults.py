"""What `auto` chooses, and that it learns whatever the units of a task."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation, TransformReward

from slipring import launch, load_policy, load_replay
from slipring.configs import AlgoConfig, Config, ConfigError, EnvConfig
from slipring.configs.loader import load_config
from slipring.data.arrays import HOST
from slipring.inference.held_noise import HeldNoise
from slipring.runtime.plan import make_plan
from slipring.storage import checkpoints
from tests.runs import config, slow

EAGER = {"mode": "serial", "compile": False, "device": "cpu", "tensorboard": False}


def filled(task, **algo):
    return make_plan(load_config({"env": {"id": task}, "algo": algo})).config.algo


def test_auto_follows_the_spaces_and_the_number_of_environments():
    small, large, discrete = map(filled, ("Pendulum-v1", "Humanoid-v5", "CartPole-v1"))
    assert small.name == "sac" and small.batch_norm and not small.target_critics
    assert large.batch_norm and large.unit_norm and large.atoms and large.normalize_rewards
    assert (discrete.name, discrete.normalize_observations) == ("dqn", True)
    paces = [filled("Pendulum-v1", num_envs=count) for count in (1, 64, 1024)]
    assert [(a.updates_per_step, a.batch_size) for a in paces] == [(1, 128), (8, 128), (16, 1024)]


@pytest.mark.parametrize(
    ("task", "steps", "random"),
    [
        ("Pendulum-v1", 1e6, 1000),
        ("Ant-v5", 1e6, 10_000),
        ("Ant-v5", 3e4, 3000),
        ("Ant-v5", 8, 1000),
    ],
)
def test_more_actions_get_a_longer_warm_up_where_the_run_has_room(task, steps, random):
    tree = {"env": {"id": task}, "training": {"total_steps": steps}}
    assert make_plan(load_config(tree)).config.algo.learning_starts == random


def test_a_key_that_is_set_holds_even_at_the_standard_value():
    keys = {"tau": 0.005, "n_step": 1, "updates_per_step": 4, "batch_size": 256, "atoms": None}
    keys |= {"hidden_sizes": (256, 256), "normalize_observations": False, "reward_scale": 1.0}
    typed = Config(env=EnvConfig(id="Ant-v5"), algo=AlgoConfig(**keys))
    for algo in (filled("Ant-v5", **keys), make_plan(load_config(typed)).config.algo):
        assert {key: getattr(algo, key) for key in keys} == keys
        assert algo.critic_hidden_sizes is None and not algo.normalize_rewards


def test_a_named_algorithm_has_its_standard_settings():
    algo = filled("Ant-v5", name="sac")
    assert (algo.tau, algo.n_step, algo.updates_per_step, algo.batch_norm) == (0.005, 1, 4, False)


@pytest.mark.parametrize(
    "keys",
    [{"memory": "gru"}, {"layer_norm": True}, {"batch_size": 1}, {"tau": 0.01}, {"atoms": 5}],
)
def test_auto_makes_way_for_keys_that_its_choices_would_not_go_with(keys):
    algo = filled("Ant-v5", **keys)
    assert algo.target_critics and algo.batch_norm == ("atoms" in keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "sac", "network": "residual"}, "needs algo.batch_norm"),
        ({"name": "flashsac", "hidden_sizes": [8, 16]}, "one equal width"),
        ({"name": "flashsac", "layer_norm": True}, "choose one"),
        ({"name": "flashsac", "batch_size": 1}, "two rows"),
        ({"name": "ppo", "batch_norm": True}, "is for sac, flashsac and td3"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        filled("Pendulum-v1", **keys)


def rescaled(task, reward, offset):
    env = TransformReward(gymnasium.make(task), lambda value: value * reward)
    space = gymnasium.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return TransformObservation(env, lambda seen: seen + np.float32(offset), space)


@pytest.mark.parametrize("task", ["Pendulum-v1", "CartPole-v1", "Humanoid-v5"])
def test_the_units_of_rewards_change_nothing_that_is_learned(tmp_path, task):
    found = []
    for reward in (1024, 1 / 1024):
        env = {"factory": f"{__name__}:rescaled"}
        env["kwargs"] = {"task": task, "reward": reward, "offset": 1000}
        training = EAGER | {"run_dir": tmp_path / str(reward), "total_steps": 320}
        algo = {"hidden_sizes": [16], "learning_starts": 160}
        launch({"env": env, "algo": algo, "training": training})
        state = next(checkpoints.readable(training["run_dir"])).state()
        found.append({name: tensor for name, tensor in state.items() if "weight" in name})
        assert state["step"] >= 20
    torch.testing.assert_close(*found, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("task", "target", "reward", "algo"),
    [
        slow("Pendulum-v1", -400, 1000, {}),
        slow("CartPole-v1", 150, 0.001, {}),
        slow("Pendulum-v1", -400, 0.001, {}),
        slow("CartPole-v1", 150, 1000, {}),
        slow("Pendulum-v1", -400, 1000, {"name": "flashsac", "hidden_sizes": [32], "n_step": 3}),
    ],
)
def test_it_learns_with_odd_rewards_and_observations_near_1000(run_dir, task, target, reward, algo):
    env = {"factory": f"{__name__}:rescaled"}
    env["kwargs"] = {"task": task, "reward": reward, "offset": 1000}
    training = EAGER | {"run_dir": run_dir, "total_steps": 60_000}
    training["stop_at_return"] = target * reward
    summary = launch({"env": env, "algo": {"hidden_sizes": [64, 64]} | algo, "training": training})
    assert summary["env_steps"] < 60_000


def test_a_resume_keeps_what_auto_chose(run_dir):
    tree = {"env": {"id": "Ant-v5"}, "training": EAGER | {"run_dir": run_dir, "total_steps": 80}}
    tree["algo"] = {"name": "auto", "tau": "auto", "hidden_sizes": [8], "learning_starts": 40}
    launch(tree)
    first = next(checkpoints.readable(run_dir)).config.algo
    assert launch(tree, ["training.total_steps=160"], resume=True)["updates"] == 15
    assert next(checkpoints.readable(run_dir)).config.algo == first and first.batch_norm


def test_a_row_s_running_return_starts_again_only_after_a_termination(run_dir):
    launch(config(run_dir, mode="serial", normalize_rewards=True, gamma=0.5))
    batch, running = load_replay(run_dir), {}
    rows = zip(batch.state["id"][:, 0].tolist(), batch.reward, batch.done, strict=True)
    expected = []
    for env, reward, done in rows:
        expected.append(0.5 * running.get(env, 0.0) + reward)
        running[env] = expected[-1] * ~done
    assert batch.done.any() and batch.truncated.any()
    torch.testing.assert_close(batch.extras["running_return"], torch.stack(expected))


def test_held_noise_lasts_k_steps_with_a_chance_of_one_over_k_squared():
    generator = np.random.default_rng(0)
    held, noise = HeldNoise(200, 4, HOST, HOST.sampler("uniform", generator)), np.zeros((200, 1))
    history = []
    for _ in range(500):
        held.renew(noise, generator.standard_normal(noise.shape))
        history.append(noise.copy())
    lengths = np.unique(history, return_counts=True)[1]
    chances = np.arange(1, 5) ** -2.0
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(
        chances / chances.sum(), abs=0.01
    )


def test_flashsac_resumes_and_exports(run_dir, tmp_path):
    import onnxruntime

    from slipring.cli.main import main

    keys = {"name": "flashsac", "mode": "serial"}
    launch(config(run_dir, "tasks:Ramp", **keys) | {"env": {"id": "Pendulum-v1"}})
    before = next(checkpoints.with_state(checkpoints.readable(run_dir), print))[1]
    assert launch(str(run_dir), ["training.total_steps=240"], resume=True)["updates"] == 50
    after = next(checkpoints.with_state(checkpoints.readable(run_dir), print))[1]
    # The statistics go on from the 20 batches that the actor had seen.
    shares = [state["fixed.actor.0.share"].item() for state in (before, after)]
    assert shares == pytest.approx([1 / 21, 1 / 26])
    assert after["returns.peak"] >= before["returns.peak"] > 0
    out = tmp_path / "policy.onnx"
    assert main(["export", str(run_dir), "--out", str(out)]) == 0
    session, seen = onnxruntime.InferenceSession(out), load_replay(run_dir).state[:5].numpy()
    (actions,) = session.run(None, {session.get_inputs()[0].name: seen})
    assert actions == pytest.approx(load_policy(run_dir)(seen), abs=1e-4)
