"""What runs when compiling, capturing or pinning fails, and what the user is told."""

import gc
import json

import pytest
import torch

from slipring import RunFailed, launch, load_replay
from slipring.compiling.cuda import capture
from slipring.ipc import cuda_driver
from tests import walk
from tests.counting import check_rows
from tests.runs import config

COMPILE_FAILED = "Compiling the update failed (the log says why), so the eager one is captured."
MISCOMPILED = "Compiling the update failed (it disagrees with eager PyTorch on "
CAPTURE_FAILED = "Capturing the update failed (the log says why), so it runs eagerly"
MISCAPTURED = "Capturing the update failed (it disagrees with eager PyTorch on "


def train(run_dir, algorithm=None, **keys):
    """Returns how the update ran, and the notices of failures."""
    keys = {"device": "cuda", "compile": "auto", "mode": "serial"} | keys
    if algorithm:
        keys["name"] = f"tests.faulty_algorithms:{algorithm}"
    summary = launch(config(run_dir, **keys))
    assert (summary["updates"], summary["updates_skipped"], summary["restarts"]) == (40, 0, 0)
    assert len(check_rows(load_replay(run_dir))) == 4
    processes = json.loads((run_dir / "health.json").read_text())["processes"]
    notices = (run_dir / "logs/supervisor.log").read_text().splitlines()
    form = next(entry["update"] for entry in processes if entry["name"] == "learner")
    return form, [notice.split(" ", 2)[2] for notice in notices if "failed" in notice]


@pytest.mark.parametrize(
    ("algorithm", "form", "told"),
    [
        ("DrawsItsOwnNoise", "compiled and captured", []),
        ("Uncompilable", "captured", [COMPILE_FAILED]),
        ("Miscompiled", "captured", [MISCOMPILED + "adam.m.log_temperature)"]),
        ("ReadsAValue", "eager", [COMPILE_FAILED, CAPTURE_FAILED]),
        ("CountsInPython", "eager", [MISCOMPILED, MISCAPTURED]),
    ],
)
def test_the_update_takes_the_fastest_form_that_is_right(run_dir, gpu, algorithm, form, told):
    # In a process of its own, as a failed capture is in a user's run.
    ran, notices = train(run_dir, algorithm, mode="async")
    assert ran == form and len(notices) == len(told)
    assert all(notice.startswith(words) for notice, words in zip(notices, told, strict=True))


def test_stepping_down_changes_nothing_that_is_learned(tmp_path, gpu):
    train(tmp_path / "captured", "Uncompilable")
    assert train(tmp_path / "eager", compile=False) == ("eager", [])
    assert torch.equal(*(load_replay(tmp_path / name).action for name in ("captured", "eager")))


def test_compile_true_does_not_step_down(run_dir, gpu):
    with pytest.raises(RunFailed, match="the compiler has crashed"):
        train(run_dir, "Uncompilable", compile=True)


def test_compile_false_captures_nothing(run_dir, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert train(run_dir, compile=False) == ("eager", [])


def test_capture_needs_no_cpp_compiler(run_dir, gpu, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    assert train(run_dir, mode="async")[0].endswith("captured")


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        ("ActReadsAValue", "the log says why"),
        ("ActCountsInPython", "it disagrees with eager PyTorch on result 0"),
    ],
)
def test_a_policy_that_cannot_be_captured_is_served_eagerly(run_dir, gpu, algorithm, cause):
    told = f"Capturing the policy failed ({cause}), so it is served eagerly."
    assert train(run_dir, algorithm, mode="async") == ("compiled and captured", [told])


@pytest.mark.parametrize("fault", ["crash", "wrong"])
def test_components_that_fail_in_their_first_call_run_eagerly(gpu, monkeypatch, fault):
    def compile_calls(calls):
        ((graph, _),) = calls
        return [lambda inputs: [2 * t for t in graph(*inputs)] if fault == "wrong" else 1 / 0]

    monkeypatch.setattr("slipring.mdp.env.compile_calls", compile_calls)
    env, notices = walk.make(2, "cuda"), []
    env.compile(notices.append)
    cause = "the log says why" if fault == "crash" else "it disagrees"
    assert len(notices) == 1 and f"components failed ({cause}" in notices[0]
    assert env.step(torch.tensor([[2.0], [5.0]], device="cuda"))[1].tolist() == [2, 5]


def test_rings_that_cannot_be_pinned_stay_unpinned(run_dir, gpu, monkeypatch):
    call = cuda_driver._call

    def register_twice(name, *arguments):
        call(name, *arguments)
        if name == "cuMemHostRegister_v2":
            try:
                call(name, *arguments)
            finally:
                call("cuMemHostUnregister", arguments[0])

    monkeypatch.setattr(cuda_driver, "_call", register_twice)
    (notice,) = train(run_dir, compile=False)[1]
    assert notice.startswith("Pinning the rings failed (cuMemHostRegister_v2 gave CUDA_ERROR_")


def test_a_failed_capture_leaves_the_stream_the_generator_and_the_allocator_usable(gpu):
    values, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        capture(lambda: values.normal_().sum().item())
    assert torch.cuda.current_stream() == stream and not (gpu and gpu.open_pools)
    assert torch.randn(4, device="cuda").isfinite().all()
    replay = capture(lambda: torch.randn(4, device="cuda"))
    assert replay().tolist() != replay().tolist()


def test_an_old_graph_is_not_collected_in_mid_capture(gpu):
    values = torch.ones(4, device="cuda")
    old = [capture(lambda: values + 1)]
    calls = []

    def function():
        if calls:
            # The graph is now garbage in a cycle, and there is enough new to start a collection.
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            calls.append([[] for _ in range(300_000)])
        calls.append(None)
        return values * 3

    gc.collect()
    assert capture(function)().tolist() == [3] * 4 and gc.isenabled()
