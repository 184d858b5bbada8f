"""What a run reports is true."""

import json

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipring import launch
from slipring.cli.main import main
from slipring.collectors.episodes import RecentEpisodes
from slipring.health import loggers
from slipring.health.files import read_metrics
from slipring.tools import plots
from tests.runs import config
from tests.tasks import Echo


class Lopsided(Echo):
    """Half of the environments end in a step with 0, and the others after 40 with -40."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.limit, self.constant = [(1, 0.0), (40, -1.0)][seed % 2]
        return super().reset(seed=seed)


@pytest.mark.parametrize("keys", [{"mode": "serial"}, {"num_collectors": 2}], ids=str)
def test_the_first_episodes_to_end_neither_stop_a_run_nor_make_its_mean(run_dir, keys):
    keys |= {"num_envs": 64, "total_steps": 64 * 100, "stop_at_return": -5}
    summary = launch(config(run_dir, Lopsided, **keys))
    assert summary["env_steps"] >= 6400 and summary["mean_return"] == pytest.approx(-20)
    assert all(m["mean_return"] in (None, pytest.approx(-20)) for m in read_metrics(run_dir))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=40))
def test_each_environment_counts_equally_however_many_episodes_it_ends(ends):
    recent, histories = RecentEpisodes(5, 5), [[] for _ in range(5)]
    for env, value in ends:
        recent.add(np.array([env]), np.array([value]), None)
        histories[env].append(value)
    if all(histories):
        expected = np.mean([np.mean(history[-2:]) for history in histories])
        complete = min(map(len, histories)) >= 2
        assert recent.score() == (pytest.approx(expected, abs=1e-9), None, complete)
    else:
        assert recent.score() is None


def test_an_evaluation_is_drawn_at_the_step_of_its_weights(run_dir, monkeypatch):
    launch(config(run_dir, "tasks:Echo", mode="serial", eval_interval=100, total_steps=600))
    lines = [line for line in read_metrics(run_dir) if "eval_return" in line]
    assert any(line["eval_env_steps"] < line["env_steps"] for line in lines)
    drawn = {}
    monkeypatch.setattr(plots, "draw_panels", lambda panels, _: drawn.update(panels))
    plots.plot_runs([run_dir], "eval_return", run_dir / "plot.png")
    ((curve,),) = drawn["eval_return", "steps"].values()
    assert curve.x.tolist() == [line["eval_env_steps"] for line in lines]

    board, steps = loggers.TensorBoard(run_dir / "board"), {}
    monkeypatch.setattr(board._writer, "add_scalar", lambda name, _, at: steps.update({name: at}))
    board.write({"env_steps": 14_170, "eval_env_steps": 10_424, "eval_return": 1, "q": 1}, [])
    board.close()
    assert (steps["eval/return"], steps["train/q"]) == (10_424, 14_170)


def test_small_returns_keep_their_digits(run_dir, capfd):
    launch(config(run_dir, "tasks:Echo", {"constant": 0.00082}, mode="serial"))
    assert main(["status", str(run_dir)]) == main(["eval", str(run_dir)]) == 0
    out, err = capfd.readouterr()
    assert (out + err).count("return 0.0041 ") == 3


def test_episodes_that_never_end_still_have_a_reward_and_a_plot(run_dir, capfd):
    summary = launch(config(run_dir, "tasks:Echo", {"constant": 0.5, "limit": -1}, mode="serial"))
    assert (summary["mean_return"], summary["mean_reward"]) == (None, 0.5)
    assert "reward 0.5 a step" in capfd.readouterr().err
    assert main(["plot", str(run_dir), "--out", str(run_dir / "plot.svg")]) == 0
    assert "mean_reward" in (run_dir / "plot.svg").read_text()


class Nested(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"arm": {"grip": {"force": 3.0}}, "a.b": 2}


def test_log_info_follows_nested_keys_and_names_one_that_never_comes(run_dir, capfd):
    tree = config(run_dir, lambda: Nested(Echo()), mode="serial")
    launch(tree, ["env.log_info=[arm.grip.force, a.b, sucess]"])
    logged = {k: v for m in read_metrics(run_dir) for k, v in m.items() if k.startswith("env/")}
    assert logged == {"env/arm.grip.force": 3, "env/a.b": 2}
    (said,) = (
        line for line in capfd.readouterr().err.splitlines() if line.startswith("env.log_info")
    )
    assert "'sucess'" in said


def test_a_setting_that_was_left_out_is_not_called_configured(run_dir):
    tree = config(run_dir, mode="serial", total_steps=8)
    del tree["algo"]["batch_size"]
    launch(tree)
    setting = json.loads((run_dir / "run_config.json").read_text())["settings"]["batch_size"]
    assert (setting["configured"], setting["effective"]) == (None, 256)
