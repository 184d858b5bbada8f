"""Rings in a GPU's memory, and collectors that work there."""

import os
import signal

import numpy as np
import pytest
import torch

from slipring import RunFailed, launch, load_replay
from slipring.ipc import cuda_driver
from slipring.ipc.arena import SharingError
from slipring.ipc.device_memory import DeviceMemory
from tests import counting
from tests.parts import Parts, exhaust
from tests.runs import Launcher, assert_steps_add_up, config
from tests.simulated_cuda import simulated


def on_device(run_dir, task, kwargs=None, *, bridged=False, **keys):
    """A config whose rings are on the GPU, and its environment too unless `bridged`."""
    tree = config(run_dir, task, kwargs, device="cuda", collector_tensor_device="cuda", **keys)
    tree["env"]["device"] = "cpu" if bridged else "cuda"
    return tree


@pytest.mark.parametrize(
    ("keys", "final_obs"),
    [
        (
            {
                "n_step": 3,
                "num_collectors": 2,
                "inference_slot_capacity": 2,
                "replay_ingress_slot_rows": 3,
            },
            True,
        ),
        ({"mode": "serial", "replay_ingress_depth": 1, "prioritized": True}, True),
        ({"mode": "serial", "n_step": 5}, False),
        ({"mode": "serial", "bridged": True, "name": "td3"}, True),
    ],
    ids=["processes", "one slot", "no last observation", "host environment"],
)
def test_rows_are_right_and_arrive_once(run_dir, gpu, keys, final_obs):
    summary = launch(on_device(run_dir, "counting:OnTensors", {"final_obs": final_obs}, **keys))
    batch = load_replay(run_dir)
    assert_steps_add_up(summary)
    assert len(counting.check_rows(batch, n_step=keys.get("n_step", 1), final_obs=final_obs)) == 4
    assert (summary["updates"], summary["rows_lost"], summary["restarts"]) == (40, 0, 0)
    assert summary["mean_return"] > 0 and batch.action[60:].std() > 0.05


@pytest.mark.parametrize("target", ["sarsa", "monte_carlo"])
def test_masks_heads_and_later_fields_work_there(run_dir, gpu, target):
    tree = on_device(run_dir, "tasks:ShopsOnDevice", mode="serial", heads=2, target=target)
    assert_steps_add_up(launch(tree))
    batch = load_replay(run_dir)
    taken = batch.curr_available_actions[range(len(batch)), batch.action[:, 0].long(), 0]
    assert (
        len(batch) > 180
        and torch.equal(batch.reward, taken)
        and 0.3 < batch.bootstrap_mask.float().mean() < 0.7
    )


def test_a_nan_never_reaches_the_replay(run_dir, gpu, monkeypatch):
    monkeypatch.setattr(
        counting, "reward", lambda _, episode, step: np.nan if episode == 6 else 1.0
    )
    summary = launch(on_device(run_dir, "counting:OnTensors", mode="serial", max_bad_share=0.1))
    assert summary["episodes_dropped"] >= 4 and summary["rows_lost"] == 0
    assert (load_replay(run_dir).reward == 1).all() and list(run_dir.glob("logs/*.npz"))


@pytest.mark.simulated_cuda
def test_a_step_reads_one_flag_from_the_gpu(run_dir, monkeypatch):
    tree = {"name": "td3", "n_step": 2, "replay_ingress_depth": 16, "device": "cuda"}
    with simulated():
        parts = Parts(run_dir, "tasks:tensor_pendulum", {"device": "cuda"}, **tree)
        parts.channels.use_policy.array()[:], workers = 1, (*parts.collectors(), parts.server())
        parts.channels.credit.array()[:] = 8
        exhaust(*workers)
        parts.channels.credit.array()[:] = 56
        # Reading a value waits for its whole stream. The rings wait only for their own events.
        reads, wait = [], torch.cuda.Stream.synchronize
        monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda s: reads.append(wait(s)))
        exhaust(*workers)
        assert parts.channels.ingress[0].counts().rows_published == 52 and len(reads) == 12


@pytest.mark.parametrize("name", ["collector-1", "inference", "learner"])
@pytest.mark.slow
def test_a_killed_process_holds_up_no_other(run_dir, kind, name):
    keys = {"total_steps": 10**9, "num_collectors": 2, "inference_host": "process", "n_step": 2}
    program = "tests.simulated_cuda" if kind == "simulated" else "slipring.cli.launch_runtime"
    # Under this setting, memory from torch's allocator cannot be shared in most containers.
    env = os.environ | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    with Launcher(
        on_device(run_dir, "counting:OnTensors", **keys), program=program, env=env
    ) as run:
        os.kill(run.health()["by_name"][name]["pid"], signal.SIGKILL)
        health = run.health(lambda h: h["restarts"] and h["by_name"][name]["state"] == "running")
        run.health(lambda later: later["env_steps"] > health["env_steps"] + 100)
        run.process.send_signal(signal.SIGINT)
        summary = run.finish(130)
    batch = load_replay(run_dir)
    seen = counting.check_rows(batch, n_step=2, gaps=name == "learner")
    assert len(seen) == 4 + 2 * (name == "collector-1") and len(batch) == summary["rows_ingested"]
    assert summary["restarts"] == 1 and "Warning" not in run.console


def test_the_launcher_gets_its_memory_back(run_dir, gpu, monkeypatch):
    calls, call = [], cuda_driver._call
    monkeypatch.setattr(cuda_driver, "_call", lambda *a: calls.append(a[0]) or call(*a))
    launch(on_device(run_dir, "counting:OnTensors"))
    assert calls.count("cuMemAlloc_v2") == calls.count("cuMemFree_v2") == 1


@pytest.mark.simulated_cuda
def test_memory_that_a_worker_cannot_map_ends_the_run_with_the_way_out(run_dir):
    words = "cuIpcOpenMemHandle_v2 gave .* training.collector_tensor_device=cpu"
    with simulated(failing=["cuIpcOpenMemHandle_v2"]), pytest.raises(RunFailed, match=words) as end:
        launch(on_device(run_dir, "counting:OnTensors"))
    assert end.value.summary["restarts"] == 0


def test_memory_that_reads_as_zero_in_a_worker_is_refused(gpu):
    memory = DeviceMemory("cuda:0")
    payload = memory.reserve((4,), "float32")
    memory.allocate()
    assert payload.array().tolist() == [0] * 4
    vars(memory).pop("block").zero_()
    with pytest.raises(SharingError, match="collector_tensor_device=cpu"):
        payload.array()
    memory.close()
