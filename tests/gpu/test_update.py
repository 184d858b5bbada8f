"""The compiled and captured update: its numbers, its repeatability, and its checkpoints."""

import multiprocessing

import pytest
import torch

from slipring import launch, load_policy, load_replay
from slipring.learner.data_parallel import Leader
from slipring.learner.replay import Shard
from slipring.storage import checkpoints, recovery
from tests.counting import check_rows
from tests.parts import UPDATES, Parts, filled_updater, random_rows
from tests.runs import config
from tests.simulated_cuda import simulated


@pytest.mark.parametrize("name", UPDATES)
def test_captured_updates_match_eager_ones_as_the_replay_grows(run_dir, gpu, name):
    keys = UPDATES[name] | {"device": "cuda", "precision": "fp32", "guarded": True}
    eager, captured = (filled_updater(run_dir, **keys) for _ in range(2))
    start = eager.snapshot()
    captured.compile(pytest.fail)
    assert captured.form == "compiled and captured"
    torch.testing.assert_close(captured.snapshot(), start, atol=0, rtol=0)
    for updater in (eager, captured):
        assert updater.update(0, 2) == 2
        updater.add(random_rows(updater._spec.schema, 200)[64:].cuda())
        assert updater.update(2, 2) == 2
    ours, theirs = captured.read_metrics(), eager.read_metrics()
    assert ours[0] == pytest.approx(theirs[0], rel=1e-2, abs=1e-4) and ours[1:] == (4, 0)
    ours, theirs = captured.snapshot(), eager.snapshot()
    for key in (key for key in start if not key.startswith(("rng", "replay"))):
        change = (theirs[key] - start[key]).double().norm()
        assert (ours[key] - theirs[key]).double().norm() <= 0.05 * change + 1e-6, key


def test_a_captured_step_that_is_not_finite_changes_nothing(run_dir, gpu):
    updater = filled_updater(run_dir, device="cuda", guarded=True)
    updater.compile(pytest.fail)
    updater.update(0)
    before = updater.snapshot()
    updater._spec.schema.views(updater.replay._rows)["reward"][:64] = torch.nan
    updater.update(1)
    after = updater.snapshot() | {"rng.cuda": before["rng.cuda"]}
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert updater.read_metrics()[1:] == (2, 1)


@pytest.mark.slow
def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(run_dir, gpu):
    def train(total, device, **keys):
        keys |= {"actor_interval": 2, "updates_per_step": 2, "prioritized": True}
        launch(config(run_dir, total_steps=total, device=device, **keys), resume=True)
        return next(checkpoints.readable(run_dir)).state()

    train(200, "cuda", compile=True)
    # With no rate, the weights stay as they arrive.
    moved = train(300, "cpu", mode="serial")
    back = train(400, "cuda", compile=True, inference_host="process", learning_rate=1e-30)
    assert (moved["step"], back["step"]) == (130, 180)
    assert torch.equal(moved["actor.0.weight"], back["actor.0.weight"])
    assert len(check_rows(load_replay(run_dir))) == 12
    assert load_policy(run_dir)({"x": torch.ones(1, 1, device="cuda")}).is_cuda


REPEATED = {
    "pinned rings": {"atoms": 11, "prioritized": True, "batch_size": 512, "num_collectors": 2},
    "CUDA rings": {"factory": "tasks:tensor_pendulum", "inference_slot_capacity": 2, "n_step": 2},
}


def repeated(folder, name, **keys):
    tree = config(folder, device="cuda", total_steps=400, compile=True, **REPEATED[name] | keys)
    tree["env"]["device"] = "cuda" if "factory" in REPEATED[name] else "cpu"
    summary = launch(tree)
    checkpoint = next(checkpoints.readable(folder))
    rows = torch.cat(list(checkpoint.rows(recovery.newest_rows(folder, pytest.fail)[1])))
    return checkpoint.state(), rows, summary["mean_return"]


@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.slow
def test_deterministic_equals_serial_bit_for_bit(tmp_path, gpu, monkeypatch, name):
    runs = []
    for mode in ("deterministic", "serial"):
        # Each chooses its kernels afresh.
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"{mode}-kernels"))
        runs.append(repeated(tmp_path / mode, name, mode=mode))
    torch.testing.assert_close(*runs, atol=0, rtol=0)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("name", REPEATED)
def test_no_order_of_the_streams_changes_a_run(tmp_path, name):
    runs = []
    for seed in range(3):
        with simulated(seed):
            runs.append(repeated(tmp_path / str(seed), name, mode="serial"))
        torch.testing.assert_close(runs[-1], runs[0], atol=0, rtol=0)


def lead_alone(plan, meeting):
    leader = Leader(plan, Shard(0, 1), meeting)
    leader.add(random_rows(plan.schema))
    leader.compile(pytest.fail)
    leader.update(0, 5)
    return leader.form, leader.read_metrics()[1:]


@pytest.mark.cuda
@pytest.mark.timeout(0)
def test_nccl_is_compiled_and_captured_with_the_update(run_dir):
    plan = Parts(run_dir, device="cuda").plan.learner.updater
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.apply(lead_alone, (plan, run_dir / "meeting"))
    assert found == ("compiled and captured", (5, 0))


@pytest.mark.cuda
@pytest.mark.timeout(0)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_learners_train_over_nccl(run_dir):
    summary = launch(config(run_dir, device="cuda", num_learners=2, compile=True))
    assert (summary["updates"], summary["updates_skipped"], summary["restarts"]) == (40, 0, 0)
    assert len(check_rows(load_replay(run_dir))) == 4
    assert "failed" not in (run_dir / "logs/supervisor.log").read_text()


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "ppo"},
        {"name": "appo", "memory": "lstm"},
        {"name": "sac", "memory": "gru", "burn_in": 1},
    ],
    ids=lambda keys: keys["name"],
)
def test_rollouts_and_sequences_are_captured_and_learn_what_eager_ones_do(tmp_path, gpu, keys):
    keys = keys | {"device": "cuda", "mode": "serial", "total_steps": 80, "precision": "fp32"}
    for compiled in (True, False):
        folder = tmp_path / str(compiled)
        tree = config(folder, "counting:OnTensors", compile=compiled, sequence_length=2, **keys)
        summary = launch(tree, ["env.device=cuda"])
        assert summary["updates_skipped"] == 0 < summary["updates"]
        assert "failed" not in (folder / "logs/supervisor.log").read_text()
        assert len(check_rows(load_replay(folder))) == 4
    ours, eager = (next(checkpoints.readable(folder)).state() for folder in tmp_path.iterdir())
    torch.testing.assert_close(ours["actor.0.weight"], eager["actor.0.weight"], atol=1e-3, rtol=0)
