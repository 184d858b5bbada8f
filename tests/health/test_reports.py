import json
import signal

import psutil
import pytest

from slipring import launch
from tests.runs import Launcher, config


def test_health_lists_separate_processes_and_idle_ones_sleep(run_dir):
    tree = config(run_dir, kwargs={"step_s": 0.05}, total_steps=10**6, learning_starts=0)
    with Launcher(tree, "training.num_collectors=2") as run:
        health = run.health(lambda health: health["updates"] > 20)
        roles = [entry["role"] for entry in health["processes"]]
        assert roles == ["supervisor", "learner", "inference", "collector", "collector"]
        assert len({entry["pid"] for entry in health["processes"]}) == 5
        assert health["bottleneck"] == "environment"
        for entry in health["processes"]:
            assert (entry["state"], entry["restarts"]) == ("running", 0)
            assert entry["rss_bytes"] > 2**20 and entry["heartbeat_age_s"] < 3
            assert entry["cpu_percent"] < 50
        assert health["by_name"]["inference"]["waits"]["requests"] > 0.5
        assert 0 < health["by_name"]["collector-1"]["steps_per_second"] < 30
        maps = psutil.Process(health["by_name"]["collector-0"]["pid"]).memory_maps()
        assert not any("libtorch" in region.path for region in maps)
        run.process.send_signal(signal.SIGINT)
        run.finish(130)


def test_a_slow_learner_is_named_as_the_bottleneck(run_dir):
    with Launcher(config(run_dir, total_steps=10**6, updates_per_step=50)) as run:
        assert run.health(lambda health: health["updates"] > 1000)["bottleneck"] == "learner"


def test_the_run_directory_describes_the_run(run_dir):
    summary = launch(config(run_dir, "tasks:Echo", {"constant": 2.0}, replay_ingress_depth=2))
    assert summary == json.loads((run_dir / "summary.json").read_text())
    assert (summary["status"], summary["mean_return"], summary["updates"]) == ("completed", 10, 40)
    assert summary["steps_per_second"] == pytest.approx(4 * summary["updates_per_second"], rel=0.2)
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    assert sum(line["episodes"] for line in lines) == 40
    assert {(m["episode_return"], m["episode_length"]) for m in lines if m["episodes"]} == {(10, 5)}
    assert any(line.get("critic_loss", 0) > 0 for line in lines)
    described = json.loads((run_dir / "run_config.json").read_text())
    assert described["settings"]["replay_ingress_depth"]["configured"] == 2
    assert described["config"]["algo"]["name"] == "sac"
    assert (described["placement"]["requested"], described["placement"]["collector_device"]) == (
        "auto",
        "cpu",
    )
    assert {log.stem for log in run_dir.glob("logs/*")} == {
        "supervisor",
        "learner",
        "inference",
        "collector-0",
    }
