import io
import os
import pty
import subprocess
import sys

import pyte
import pytest
from rich.console import Console

from slipring.health import console
from slipring.health.bottleneck import bottleneck
from slipring.health.metrics import ProgressTrend
from slipring.health.view import render, sparkline
from tests.runs import ROOT, Launcher, config


def health_of(collectors):
    def entry(name, role, **figures):
        common = {
            "node": "host",
            "state": "running",
            "restarts": 0,
            "cpu_percent": 50,
            "rss_bytes": 2**26,
        }
        return {"name": name, "role": role, **common, "waits": {"inference": 0.25}} | figures

    processes = [entry("learner", "learner", updates_per_second=200)]
    processes += [
        entry(f"collector-{i}", "collector", steps_per_second=1000) for i in range(collectors)
    ]
    processes[-1] |= {"state": "restarting", "restarts": 2}
    figures = {
        "env_steps": 250,
        "total_steps": 1000,
        "seconds_left": 3725,
        "bottleneck": "inference",
    }
    return {
        "title": "[red]task\x1b[2J",
        "processes": processes,
        "return_history": range(300),
        **figures,
    }


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.parametrize("collectors", [2, 32])
def test_the_view_fits_the_screen_and_never_hides_a_collector_in_trouble(width, collectors):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(render(health_of(collectors), width, 24))
    text = captured.get()
    assert len(text.splitlines()) <= 24 and "…" not in text
    assert "[red]task\\x1b[2J" in text and "1:02:05 left" in text and "restarting" in text
    assert "training.inference_slot_capacity" in text and ("23 more" in text) == (collectors == 32)


def test_a_sparkline_spans_its_values():
    assert (sparkline([], 5), sparkline([3], 5), sparkline([0, 0, 7, 7, 2, 4], 3)) == (
        "",
        "▁",
        "▁█▄",
    )


def test_the_trend_gives_time_left_the_ratio_and_time_without_progress():
    trend = ProgressTrend()
    for now, steps, updates in ((1, 0, 0), (11, 800, 400), (21, 800, 400)):
        trend.add(now, steps, updates, None)
    figures = trend.figures(total_steps=1000, num_envs=8)
    assert [figures[k] for k in ("seconds_left", "update_ratio", "seconds_without_progress")] == [
        5,
        4,
        10,
    ]


def test_a_terminal_gets_the_live_view(run_dir):
    (run_dir.parent / "c.yaml").write_text(
        repr(config(run_dir, total_steps=10**9)).replace("False", "false")
    )
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "slipring.cli.launch_runtime",
        "--config",
        run_dir.parent / "c.yaml",
    ]
    with subprocess.Popen(
        command, stderr=theirs, cwd=ROOT, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(theirs)
        screen = b""
        while b"Bottleneck" not in screen:
            screen += os.read(ours, 2**16)
        run.terminate()
        while b"The run is in" not in screen:
            screen += os.read(ours, 2**16)
    os.close(ours)
    assert b"collector-0" in screen and b"p99" in screen and run.returncode == 143


def test_a_resize_leaves_one_view_on_the_screen(monkeypatch):
    written, screen = io.StringIO(newline="\r\n"), pyte.Screen(60, 40)
    written.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", written)
    monkeypatch.setenv("TERM", "xterm")
    shown = console.Console()
    shown.show(health_of(2), "")
    for columns in (120, 60):
        shown._view.console.size = (columns, 40)
        shown.show(health_of(2), "")
    # All of it at the last width, as a terminal wraps its lines again when it narrows.
    pyte.Stream(screen).feed(written.getvalue())
    assert sum(line.startswith("[red]task") for line in screen.display) == 1
    shown.close()


def test_a_learner_that_has_not_updated_is_not_the_bottleneck():
    learner, collector = health_of(2)["processes"][:2]
    assert bottleneck([learner | {"has_updated": False}, collector]) == "environment"
    assert bottleneck([learner | {"has_updated": True}, collector]) == "learner"


def test_a_slow_policy_is_named_as_the_bottleneck(run_dir):
    keys = {"network": "tests.slow_policy:Slow", "total_steps": 10**6, "learning_starts": 0}
    with Launcher(config(run_dir, **keys)) as run:
        health = run.health(lambda health: health["updates"] > 20)
    assert (
        health["bottleneck"] == "inference"
        and health["by_name"]["inference"]["latency_p50_ms"] > 100
    )
