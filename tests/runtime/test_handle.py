import os
import signal
import subprocess
import sys

import psutil
import pytest

import slipring
from slipring.health.files import read_json, read_metrics
from tests.runs import ROOT, assert_steps_add_up, config, wait_for

ENDLESS = {"total_steps": 10**9, "inference_host": "thread"}


def until(run, condition):
    return next(report for report in run if condition(report))


def test_runs_go_on_side_by_side_and_keep_their_values_through_a_restart_and_a_resume(tmp_path):
    trees = [config(tmp_path / name, "tunable:Tunable", **ENDLESS) for name in "ab"]
    before = {*psutil.Process().children(recursive=True)}
    with (
        slipring.start(trees[0]) as one,
        slipring.start(trees[1], ["env.curriculum.level=5"]) as two,
    ):
        assert one.summary is None and one.run_dir == tmp_path / "a"
        with pytest.raises(slipring.ConfigError, match="no attribute 'levl'"):
            one.set_env(levl=1)
        seen = [next(iter(two))]
        one.set_env(level=3)
        assert until(one, lambda report: report["mean_reward"] == 3)["curriculum/level"] == 3
        processes = read_json(one.run_dir, "health.json")["processes"]
        os.kill(next(p["pid"] for p in processes if p["role"] == "collector"), signal.SIGKILL)
        steps = until(one, lambda report: report["restarts"])["env_steps"]
        until(one, lambda report: report["env_steps"] > steps + 100)
        one.stop()
        for report in two:
            seen.append(report)
            if report["updates"]:
                two.stop()
            two.set_env(level=5)
    assert seen == read_metrics(two.run_dir) and two.summary["mean_reward"] == 5
    assert one.summary == read_json(one.run_dir, "summary.json")
    assert (one.summary["status"], one.summary["signal"]) == ("interrupted", None)
    assert_steps_add_up(one.summary)
    left = {*psutil.Process().children(recursive=True)} - before
    assert [p for p in left if "resource_tracker" not in " ".join(p.cmdline())] == []

    more = [f"training.total_steps={one.summary['env_steps'] + 200}", "training.mode=serial"]
    slipring.launch(one.run_dir, more, resume=True)
    rewards = slipring.load_replay(one.run_dir).reward.tolist()
    assert {*rewards[rewards.index(3) :]} == {3}


def test_a_failed_run_raises_and_a_bad_config_does_so_at_once(run_dir):
    with pytest.raises(slipring.ConfigError, match=r"algo\.gama"):
        slipring.start(config(run_dir), ["algo.gama=1"])
    tree = config(run_dir, "tunable:Tunable", {"breaks_at": 5}, **ENDLESS)
    with pytest.raises(slipring.RunFailed, match="only a new"), slipring.start(tree) as run:
        pass
    assert run.summary["status"] == "failed"


SCRIPT = """
import sys, slipring, gymnasium
from tests.runs import config

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

tree = config(sys.argv[1], "tunable:Tunable", total_steps=10**9, inference_host="thread")
with slipring.start(tree, {"env.wrappers": [Doubled]}) as run:
    for report in run:
        pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_script_saves_its_run(run_dir, number):
    with subprocess.Popen([sys.executable, "-c", SCRIPT, run_dir], cwd=ROOT) as script:
        try:
            wait_for(lambda: (read_json(run_dir, "health.json") or {}).get("updates"))
            script.send_signal(number)
            assert script.wait(60) == -number
        finally:
            script.kill()
    summary = read_json(run_dir, "summary.json")
    assert (summary["status"], summary["rows_lost"]) == ("interrupted", 0)
    assert slipring.load_replay(run_dir).reward.tolist() == [-2] * summary["env_steps"]
