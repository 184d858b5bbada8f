"""Evaluation and export build the task that was trained."""

import pathlib
import random

import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from slipring import launch, load_policy
from slipring.tools.evaluate_run import evaluate
from slipring.tools.export import export
from tests.runs import config
from tests.tasks import Echo


class Global(Echo):
    def __init__(self):
        super().__init__()
        self.size = np.random.random()  # noqa: NPY002

    def step(self, action):
        observation, _, *rest = super().step(action)
        drawn = np.random.random() + random.random() + torch.rand(1).item()  # noqa: NPY002
        return observation, self.size * drawn, *rest


def test_an_environment_that_draws_from_global_generators_has_one_score(run_dir):
    summary = launch(config(run_dir, Global, mode="serial", eval_interval=100))
    first, second = evaluate(run_dir), evaluate(run_dir)
    assert first["returns"] == second["returns"] and len(set(first["returns"])) == 10
    assert first["mean_return"] == pytest.approx(summary["eval_return"])


class OneWorld(Echo):
    """All of its copies in a process step the same world."""

    builds = time = 0

    def __init__(self, render_mode=None):
        super().__init__(limit=20)
        OneWorld.builds += 1

    def reset(self, **keys):
        OneWorld.time = 0
        return super().reset(**keys)

    def step(self, action):
        before, OneWorld.time = self.steps, OneWorld.time + 1
        observation, _, *rest = super().step(action)
        return observation, float(OneWorld.time - before), *rest

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def test_no_process_has_more_copies_than_in_training_or_builds_twice(run_dir):
    summary = launch(config(run_dir, OneWorld, num_envs=2, num_collectors=2, eval_interval=100))
    OneWorld.builds = 0
    score = evaluate(run_dir, video=run_dir / "film.gif")
    assert (summary["eval_return"], score["mean_return"], OneWorld.builds) == (20, 20, 1)


KWARGS = {
    "plain": {"table": {1: "one", 2.5: None}, "text": "010", "limit": float("inf"), "raw": b"a"},
    "objects": {"pair": (1, 2), "path": pathlib.Path("a"), "set": {3}, "dtype": np.dtype("f4")},
}


def particular(name, **given):
    assert repr(given) == repr(KWARGS[name])
    return Echo(constant=1.0)


@pytest.mark.parametrize("name", KWARGS)
def test_keywords_come_back_as_they_trained(run_dir, name):
    tree = config(run_dir, particular, {"name": name, **KWARGS[name]}, mode="serial")
    launch(tree)
    assert evaluate(run_dir)["mean_return"] == 5
    assert launch(tree, ["training.total_steps=240"], resume=True)["env_steps"] == 240
    assert (run_dir / "environment.pickle").exists() == (name == "objects")


def test_an_id_that_a_script_registered_is_found_again(run_dir):
    gymnasium.register("Scripted-v0", "tests.tasks:Echo", kwargs={"constant": 3.0})
    launch(config(run_dir, "tasks:Echo", mode="serial") | {"env": {"id": "Scripted-v0"}})
    del gymnasium.registry["Scripted-v0"]
    assert evaluate(run_dir)["mean_return"] == 15


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("backend", "task"), [("envpool", "Pong-v5"), ("tensor", "Pendulum-v1")])
def test_a_video_is_of_the_backend_that_trained(run_dir, monkeypatch, backend, task):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    keys = {"mode": "serial", "total_steps": 44, "eval_max_steps": 6, "replay_capacity": 100}
    launch(config(run_dir, "tasks:Echo", **keys) | {"env": {"id": task, "backend": backend}})
    result = evaluate(run_dir, episodes=1, video=run_dir / "film.mp4")
    frames = imageio.mimread(run_dir / "film.mp4")
    assert len(frames) == 6 and frames[-1].std() > 5 and "env_id" not in str(result)


class Named(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Echo(actions="double"))
        self.observation_space = spaces.Dict(
            dict.fromkeys(("actions", "relu"), self.env.observation_space)
        )

    def observation(self, observation):
        return {"actions": observation, "relu": -observation}


@pytest.mark.parametrize("opset", [None, 17])
def test_an_export_suits_an_old_runtime_whatever_its_inputs_are_called(run_dir, opset):
    launch(config(run_dir, Named, mode="serial"))
    export(run_dir, path := run_dir / "policy.onnx", opset=opset)
    model, x = onnx.load(path), np.float32([[0.5], [-1e6]])
    assert model.opset_import[0].version == (opset or 13) and model.ir_version <= 8
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"input_actions": x, "relu": -x})
    assert actions.dtype == np.float32 and all(map(Named().action_space.contains, actions))
    np.testing.assert_allclose(actions, load_policy(run_dir)({"actions": x, "relu": -x}), atol=1e-6)
