"""Curricula, wrappers from a config, and what an episode's last step reports."""

import math
import types

import gymnasium
import numpy as np
import pytest
import torch

from slipring import ConfigError, evaluate, launch, load_replay
from slipring.configs.curriculum import values_at
from slipring.configs.loader import load_config
from slipring.envs.parameters import set_parameter
from slipring.health.files import read_metrics
from slipring.mdp import env as component_env
from tests import tunable
from tests.runs import config


@pytest.fixture(autouse=True)
def _probe_in_this_process(monkeypatch):
    from slipring.envs import probe

    monkeypatch.setattr(probe, "may_be_simulator", lambda _: False)


def curriculum_of(*overrides):
    return load_config({"env": {"id": "any"}}, overrides).env.curriculum


@pytest.mark.parametrize(
    "text",
    [
        "env.curriculum.a.b={0: 0, 1e3: 1}",
        "env.curriculum.a.b=[[1000, 1.0], [0, 0.0]]",
        "env.curriculum={a.b: {'0': 0, 1_000: 1}}",
    ],
)
def test_each_way_to_write_a_curriculum_gives_the_same_values(text):
    found = [values_at(curriculum_of(text), steps) for steps in (0, 250, 1000, math.inf)]
    assert found == [{"a.b": value} for value in (0, 0.25, 1, 1)]


def test_words_and_repeated_steps_jump_and_lists_move():
    words = (
        "word: {10: a, 20: b}, level: [[0, 1], [15, 1], [15, 2]], span: {0: [0, 0], 20: [-2, 4]}"
    )
    curriculum = curriculum_of(f"env.curriculum={{{words}, fixed: 3}}")
    assert values_at(curriculum, 5) == {"word": "a", "level": 1, "span": [-0.5, 1], "fixed": 3}
    assert values_at(curriculum, 15) == {"word": "a", "level": 2, "span": [-1.5, 3], "fixed": 3}
    with pytest.raises(ConfigError, match=r"env\.curriculum\.a: expected a whole number"):
        curriculum_of("env.curriculum.a={-5: 1}")


@pytest.mark.parametrize(
    ("task", "kwargs", "name"),
    [
        ("Tunable", {}, "level"),
        ("Tunable", {"breaks_at": 30}, "level"),
        ("vector", {"mode": "SAME_STEP"}, "level"),
        ("vector", {"mode": "SAME_STEP", "processes": True}, "level"),
        ("components", {}, "pay.weight"),
    ],
)
def test_values_follow_the_steps_through_rebuilds_and_a_resume(run_dir, task, kwargs, name):
    tree = config(run_dir, f"tunable:{task}", kwargs, mode="serial", max_bad_share=0.1)
    launch(tree, [f"env.curriculum.{name}={{0: 0, 1000: 1000}}"])
    launch(run_dir, ["training.total_steps=400"], resume=True)
    rows = load_replay(run_dir)
    behind = torch.arange(len(rows)) - rows.reward
    assert behind.min() > -12 and behind.max() < 16 and rows.reward[0] == 0
    assert 384 <= read_metrics(run_dir)[-1][f"curriculum/{name}"] < 400
    if task != "components":
        # The observation of each reset has the value too.
        assert (rows.reward - rows.state[:, 0]).abs().max() < 20


def test_a_name_that_the_environment_lacks_is_refused_at_launch(run_dir):
    with pytest.raises(ConfigError, match=r"env\.curriculum\.levl: .* no attribute 'levl'"):
        launch(config(run_dir, "tunable:Tunable"), ["env.curriculum.levl=1"])


def test_a_name_reaches_setters_wrappers_nested_values_and_tensors():
    env = gymnasium.wrappers.TimeLimit(inner := tunable.Tunable(), 5)
    inner.cfg = types.SimpleNamespace(terms={"gain": (gain := torch.zeros(3))}, span=np.zeros(2))
    inner.set_mode = (calls := []).append
    given = {
        "level": 2,
        "_max_episode_steps": 9,
        "cfg.terms.gain": 4,
        "cfg.span": [1, 2],
        "mode": "x",
    }
    for name, value in given.items():
        set_parameter(env, name, value)
    assert (inner.level, env._max_episode_steps, calls) == (2, 9, ["x"])
    assert (gain.tolist(), inner.cfg.span.tolist()) == ([4, 4, 4], [1, 2])
    with pytest.raises(AttributeError, match="spam"):
        set_parameter(env, "cfg.spam", 1)


def test_a_components_weight_needs_no_compile_and_its_number_only_one(monkeypatch):
    from slipring.compiling.builder import trace

    builds = []

    def traced(calls):
        builds.append(graph := trace(*calls[0]))
        return [lambda inputs: graph(*inputs)]

    monkeypatch.setattr(component_env, "compile_calls", traced)
    task, paid = tunable.components(2, "cpu"), []
    task.compile(pytest.fail)
    for name, value in [
        ("weight", 2),
        ("weight", 3),
        ("factor", 0.5),
        ("factor", 2),
        ("weight", 1),
    ]:
        set_parameter(task, f"pay.{name}", value)
        paid.append((task.step(torch.zeros(2, 1))[1][0].item(), len(builds)))
    assert paid == [(2, 1), (3, 1), (1.5, 2), (6, 2), (2, 2)] and task._compiled


class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, size=1):
        super().__init__(env)
        self.size = size

    def reward(self, reward):
        return reward + self.size


def test_wrappers_go_on_in_order_for_training_and_evaluation(run_dir):
    wrappers = [
        f"{__name__}:Bonus",
        {Bonus: {"size": 3}},
        {"gymnasium.wrappers:TransformReward": {"func": lambda reward: 10 * reward}},
        lambda env: gymnasium.wrappers.TimeLimit(env, 1),
    ]
    launch(config(run_dir, "tunable:Tunable", mode="serial"), {"env.wrappers": wrappers})
    launch(run_dir, ["training.total_steps=240"], resume=True)
    assert load_replay(run_dir).reward.tolist() == [30] * 240
    assert evaluate(run_dir, 2)["returns"] == [30, 30]


def test_a_vector_wrapper_goes_around_envpool(run_dir):
    wrappers = [{"gymnasium.wrappers.vector:ClipReward": {"max_reward": 0.5}}]
    env = {"id": "CartPole-v1", "backend": "envpool", "wrappers": wrappers}
    launch(config(run_dir, "tasks", mode="serial") | {"env": env})
    assert load_replay(run_dir).reward.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("task", "wrappers", "cause"),
    [
        ("Tunable", "[gymnasium.wrappers:Nothing]", "Nothing: AttributeError"),
        ("Tunable", "[{gymnasium.wrappers:TimeLimit: {steps: 3}}]", "unexpected keyword .*steps"),
        ("Tunable", "[{gymnasium.wrappers:TimeLimit: null, steps: 3}]", "indented under it"),
        ("vector", "[gymnasium.wrappers:ClipAction]", "this is a vector"),
    ],
)
def test_a_wrapper_that_cannot_be_built_is_named(run_dir, task, wrappers, cause):
    with pytest.raises(ConfigError, match=f"env.wrappers: .*{cause}"):
        launch(config(run_dir, f"tunable:{task}"), [f"env.wrappers={wrappers}"])


@pytest.mark.parametrize("mode", [None, "SAME_STEP", "NEXT_STEP", "DISABLED"])
def test_what_an_episode_reports_at_its_end_is_averaged_over_episodes(run_dir, mode):
    task = ("tunable:vector", {"mode": mode}) if mode else ("tunable:Tunable",)
    launch(config(run_dir, *task, mode="serial"), ["env.log_info=steps"])
    lines = [line for line in read_metrics(run_dir) if line["episodes"]]
    assert lines and all(m["final/steps"] == pytest.approx(m["episode_length"]) for m in lines)
    scores = evaluate(run_dir, 7)
    assert scores["final_info"].keys() == {"steps", "push"} and len({*scores["lengths"]}) > 1
    assert scores["final_info"]["steps"] == pytest.approx(scores["mean_length"])


def test_a_component_task_reports_how_its_episodes_ended(run_dir):
    launch(config(run_dir, "tunable:components", mode="serial"))
    last = read_metrics(run_dir)[-1]
    assert last["final/termination/out"] == 1 > last["env/termination/out"]
    assert evaluate(run_dir, 4)["final_info"] == {"termination/out": 1}
