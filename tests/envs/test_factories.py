"""What steps under Gymnasium in a script trains here, or is refused with the way out."""

import functools
import logging
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from slipring import ConfigError, RunFailed, launch, load_replay
from slipring.tools.evaluate_run import evaluate
from tests.runs import ROOT, config
from tests.tasks import Echo


def passes_on(**keys):
    return gymnasium.make("Pendulum-v1", **keys)


def vector_through_keywords(**keys):
    return gymnasium.make_vec("Pendulum-v1", keys.get("num_envs", 1))


def test_a_factory_gets_num_envs_only_by_name(tmp_path):
    launch(config(tmp_path / "single", passes_on, {"max_episode_steps": 10}, mode="serial"))
    assert load_replay(tmp_path / "single").truncated.sum() == 20
    with pytest.raises(ConfigError, match="add a parameter `num_envs`"):
        launch(config(tmp_path / "vector", vector_through_keywords))


@pytest.mark.parametrize(
    ("factory", "kwargs"),
    [
        (Echo, {"constant": np.float32(2)}),
        (lambda: Echo(constant=2.0), {}),
        (functools.partial(Echo, constant=2.0), {}),
    ],
    ids=["class", "lambda", "partial"],
)
def test_python_values_configure_a_run_and_its_evaluation(run_dir, factory, kwargs):
    overrides = {"training.total_steps": np.int64(80), "algo": {"hidden_sizes": (4,)}}
    summary = launch(config(run_dir, factory, kwargs), overrides)
    assert (summary["mean_return"], summary["env_steps"]) == (10, 80)
    assert evaluate(run_dir)["mean_return"] == 10


class FourValues(Echo):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class Unseeded(Echo):
    def reset(self):
        return self.observation_space.sample()


class BareReset(Echo):
    def reset(self, **keys):
        return super().reset(**keys)[0]


@pytest.mark.parametrize("factory", [FourValues, Unseeded, BareReset])
def test_the_old_gym_api_is_named_with_its_wrapper(run_dir, factory):
    with pytest.raises((ConfigError, RunFailed), match=r"old Gym API.*GymV21CompatibilityV0"):
        launch(config(run_dir, factory, mode="serial", max_bad_share=0.05))


def normalized():
    return gymnasium.wrappers.NormalizeObservation(Echo())


def normalized_vector(num_envs):
    inner = gymnasium.vector.SyncVectorEnv([Echo] * num_envs)
    return gymnasium.wrappers.vector.NormalizeObservation(inner)


@pytest.mark.parametrize("factory", [normalized, normalized_vector])
def test_statistics_that_the_policy_would_lack_are_refused(run_dir, factory):
    with pytest.raises(ConfigError, match=r"set algo\.normalize_observations"):
        launch(config(run_dir, factory))


class Chatty(Echo):
    def reset(self, **keys):
        logging.getLogger("simulator").info("the scene is loaded")
        return super().reset(**keys)


def test_an_environments_logging_reaches_the_collectors_log(run_dir):
    launch(config(run_dir, Chatty))
    assert "the scene is loaded" in (run_dir / "logs/collector-0.log").read_text()


def test_torch_is_seeded_for_an_id_whose_module_imports_it(tmp_path, monkeypatch):
    (tmp_path / "late_torch.py").write_text("""
import gymnasium
from tests.tasks import Echo
class Noisy(Echo):
    def __init__(self):
        import torch
        super().__init__()
        self._observe = lambda: torch.rand(1).numpy()
gymnasium.register("Noisy-v0", "late_torch:Noisy")
""")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        tree = config(tmp_path / name, "tasks:Echo", total_steps=40)
        launch(tree | {"env": {"id": "late_torch:Noisy-v0"}})
    first, second = (load_replay(tmp_path / name).state for name in "ab")
    assert first.equal(second) and len(first.unique()) == 40


def test_launching_leaves_the_callers_generators_and_start_method(tmp_path):
    code = f"""
import multiprocessing, random, numpy, torch, slipring
def draws():
    return random.random(), numpy.random.random(), torch.rand(1).item()
def seed():
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
expected = seed() or draws()
seed()
slipring.launch({config(tmp_path / "serial", mode="serial")!r})
slipring.launch({config(tmp_path / "async")!r})
assert draws() == expected
multiprocessing.set_start_method("fork")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
