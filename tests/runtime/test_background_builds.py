"""A first run trains while the compiler works."""

import os
import pickle
import signal
import threading

import psutil
import pytest
import torch

from slipring import load_replay
from slipring.compiling import builder, compiler
from tests.counting import check_rows
from tests.parts import Parts, exhaust
from tests.runs import Launcher, config, is_alive, wait_for


@pytest.fixture
def cold(tmp_path):
    """The variables of a run with an empty cache, and a temporary folder of its own."""
    (tmp_path / "tmp").mkdir()
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path / "tmp")}


def learner(health):
    return health["by_name"]["learner"]


def test_changing_over_leaves_no_trace_in_what_is_learned(tmp_path, monkeypatch):
    def build(function, tensors, threads, library):
        go_on.wait()
        built[library] = pickle.loads(pickle.dumps(function))

    def load_library(library):
        return lambda inputs: used.add(library) or built[library](*inputs)

    go_on, built, used, states = threading.Event(), {}, set(), []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(compiler.torch_internals, "load_library", load_library)
    for setting in ("auto", False):
        parts = Parts(tmp_path / str(setting), compile=setting, prioritized=True, batch_norm=True)
        trainer, server = parts.trainer(), parts.server()
        workers, learner = [trainer, server, *parts.collectors()], trainer._learner
        while learner.progress.updates < 20:
            for worker in workers:
                worker.step()
        assert learner.updater.form == "eager"
        go_on.set()
        for builds in filter(None, (trainer._builds, server._build)):
            builds.load()
        exhaust(*workers)
        assert learner.updater.form == ("compiled" if setting else "eager")
        states.append(learner.updater.snapshot())
        trainer.close()
    assert len(used) == 3 and states[0]["step"] == 40
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.slow
def test_updates_are_eager_and_then_compiled(run_dir, tmp_path, cold):
    # A slow environment, which leaves the cores to the compiler.
    tree = config(run_dir, kwargs={"step_s": 0.01}, compile="auto", total_steps=10**7)
    with Launcher(tree, env=cold) as run:
        assert learner(run.health())["update"] == "eager"
        switched = run.health(lambda health: learner(health)["update"] == "compiled", seconds=240)
        wait_for(lambda: not list(tmp_path.glob("slipring/*.build")), seconds=240)
        built = run.health()["updates"]
        run.health(lambda health: health["updates"] > built + 20)
        run.process.send_signal(signal.SIGINT)
        summary = run.finish(130)
    assert switched["updates"] > 20 and "failed" not in run.console
    assert (summary["restarts"], summary["rows_lost"], summary["updates_skipped"]) == (0, 0, 0)
    assert len(check_rows(load_replay(run_dir))) == 4
    assert len(list(tmp_path.glob("slipring/*.so"))) == 2


def test_a_short_run_neither_waits_for_its_builds_nor_leaves_them_running(run_dir, tmp_path, cold):
    with Launcher(config(run_dir, compile="auto"), env=cold) as run:
        seen = set()
        while run.process.poll() is None:
            seen |= {p for p in run.descendants() if is_build(p)}
            threading.Event().wait(0.1)
        assert run.finish()["updates"] == 40
    wait_for(lambda: not any(map(is_alive, seen)), seconds=5)
    assert len(seen) == len(list(tmp_path.glob("slipring/*.build"))) == 2
    assert not [path for path in tmp_path.glob("tmp/**/*") if path.is_file()]


def is_build(process):
    try:
        return "slipring.ipc.one_off" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def test_a_build_that_was_begun_before_is_waited_for(tmp_path, monkeypatch):
    def fail(_):
        began.set()
        go_on.wait()
        raise RuntimeError("no compiler")

    began, go_on, call = threading.Event(), threading.Event(), (lambda x: (-x,), [torch.ones(2)])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(builder.one_off, "call", fail)
    first = compiler.Builds([call], background=True)
    began.wait()
    second = compiler.Builds([call], background=True)
    assert second.due and not first.due
    go_on.set()
    for each in (first, second):
        with pytest.raises(RuntimeError, match="no compiler"):
            each.load()
    assert first.due and not list(tmp_path.glob("slipring/*.build"))
