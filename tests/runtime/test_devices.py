"""One contract for rings in a device's memory.

Without a GPU, "cpu:0" stands in: it takes the collector's tensor path and shares tensors between
processes as CUDA does, though with no streams or events.
"""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from slipring import RunFailed, launch, load_policy, load_replay
from slipring.ipc.arena import SharingError
from slipring.ipc.device_memory import DeviceMemory
from slipring.runtime import checkpoints, plan
from tests import counting
from tests.parts import Parts, exhaust
from tests.runs import assert_books_balance, config


@pytest.fixture(params=["cpu:0", pytest.param("cuda", marks=pytest.mark.cuda)])
def on_device(request, monkeypatch):
    """Makes a config whose rings are on the device, and its environment too unless `bridged`."""

    def tree(run_dir, task, kwargs=None, *, bridged=False, **keys):
        if request.param == "cuda":
            made = config(
                run_dir, task, kwargs, device="cuda", collector_tensor_device="cuda", **keys
            )
            made["env"]["device"] = "cpu" if bridged else "cuda"
            return made
        where = {"ring_device": "cpu:0", "env_device": "cpu" if bridged else "cpu:0"}
        placement = dataclasses.replace(
            plan.resolve_inference_placement(learner_device="cpu"), **where
        )
        monkeypatch.setattr(plan, "resolve_inference_placement", lambda **_: placement)
        return config(run_dir, task, kwargs, **keys)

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
def test_rows_are_right_and_arrive_once(run_dir, on_device, keys, final_obs):
    summary = launch(on_device(run_dir, "counting:OnTensors", {"final_obs": final_obs}, **keys))
    batch = load_replay(run_dir)
    assert_books_balance(summary)
    assert len(counting.check_rows(batch, n_step=keys.get("n_step", 1), final_obs=final_obs)) == 4
    assert (summary["updates"], summary["rows_lost"], summary["restarts"]) == (40, 0, 0)
    assert summary["mean_return"] > 0 and batch.action[60:].std() > 0.05


@pytest.mark.parametrize("target", ["sarsa", "monte_carlo"])
def test_masks_heads_and_later_fields_work_there(run_dir, on_device, target):
    tree = on_device(run_dir, "tasks:ShopsOnDevice", mode="serial", heads=2, target=target)
    assert_books_balance(launch(tree))
    batch = load_replay(run_dir)
    taken = batch.curr_available_actions[range(len(batch)), batch.action[:, 0].long(), 0]
    assert (
        len(batch) > 180
        and torch.equal(batch.reward, taken)
        and 0.3 < batch.bootstrap_mask.float().mean() < 0.7
    )


def test_a_nan_never_reaches_the_replay(run_dir, on_device, monkeypatch):
    monkeypatch.setattr(
        counting, "reward", lambda _, episode, step: np.nan if episode == 6 else 1.0
    )
    with pytest.raises(RunFailed, match=r"collector-0, environment \d: reward is not finite"):
        launch(on_device(run_dir, "counting:OnTensors", mode="serial"))
    assert (load_replay(run_dir).reward == 1).all() and list(run_dir.glob("logs/*.npz"))


class HostReads(TorchDispatchMode):
    """Counts the operations whose result or its shape the host has to wait for."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = "index" in str(func) and any(
            getattr(i, "dtype", None) == torch.bool for i in args[1] if isinstance(args[1], list)
        )
        self.count += masked or any(
            name in str(func) for name in ("_local_scalar", "nonzero", "masked_select")
        )
        return func(*args, **(kwargs or {}))


def test_a_step_reads_nothing_on_the_host_but_its_deferred_verdicts(run_dir, monkeypatch):
    where = {"ring_device": "cpu:0", "env_device": "cpu:0"}
    placement = dataclasses.replace(plan.resolve_inference_placement(learner_device="cpu"), **where)
    monkeypatch.setattr(plan, "resolve_inference_placement", lambda **_: placement)
    # As on a GPU: a verdict is queued, and the environment cannot look whether an episode ended.
    monkeypatch.setattr("slipring.collectors.guard.Guard._judge", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    parts = Parts(run_dir, "tasks:tensor_pendulum", name="td3", n_step=2, replay_ingress_depth=16)
    parts.channels.use_policy.array()[:], workers = 1, (*parts.collectors(), parts.server())
    parts.channels.credit.array()[:] = 8
    exhaust(*workers)
    parts.channels.credit.array()[:] = 56
    for name in ("numpy", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, partial(pytest.fail, f"{name} was called"))
    with HostReads() as reads:
        exhaust(*workers)
        assert reads.count == 0 and parts.channels.ingress[0].counts().rows_published == 52
        assert torch.ones(()).item() and reads.count == 1


def test_memory_that_reads_as_zero_in_a_worker_is_refused():
    memory = DeviceMemory("cpu:0")
    memory._pattern.zero_()
    with pytest.raises(SharingError, match="collector_tensor_device=cpu"):
        memory.arrays  # noqa: B018


@pytest.mark.cuda
@pytest.mark.parametrize("host", ["thread", "process"])
def test_a_captured_learner_on_pinned_rings_moves_to_the_cpu_and_back(run_dir, host):
    def train(total, device, **keys):
        keys |= {
            "actor_interval": 2,
            "updates_per_step": 2,
            "prioritized": True,
            "inference_host": host,
        }
        return launch(config(run_dir, total_steps=total, device=device, **keys), resume=True)

    train(200, "cuda", compile=True)
    train(300, "cpu", mode="serial")
    summary = train(400, "cuda", compile=True)
    assert (summary["updates"], summary["updates_skipped"]) == (180, 0)
    assert next(checkpoints.readable(run_dir)).state()["step"] == 180
    assert len(counting.check_rows(load_replay(run_dir))) == 12
    assert load_policy(run_dir)({"x": torch.ones(1, 1, device="cuda")}).is_cuda
