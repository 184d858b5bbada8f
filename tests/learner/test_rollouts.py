"""Rollouts, through real collectors, restarts and resumes."""

import os
import signal

import pytest
import torch

from slipring import launch, load_replay
from slipring.algorithms import Ppo
from slipring.ipc.channels import Phase
from slipring.storage import checkpoints
from tests import counting
from tests.parts import Parts, exhaust
from tests.runs import Launcher, config, wait_for


@pytest.fixture
def rollouts(monkeypatch):
    """The stored fields, the assessed values and the filled fields of each that is prepared."""
    seen, prepare = [], Ppo.prepare

    def noting(self, state, rollout):
        changed, filled = prepare(self, state, rollout)
        seen.append(({name: values.clone() for name, values in rollout.items()}, filled))
        return changed, filled

    monkeypatch.setattr(Ppo, "prepare", noting)
    return seen


@pytest.mark.parametrize("name", ["ppo", "appo"])
@pytest.mark.parametrize(
    "task",
    [("counting:Counting",), ("counting:OnTensors", {"final_obs": False})],
    ids=["single", "no last observation"],
)
def test_targets_are_right_across_episodes_and_a_killed_collector(run_dir, rollouts, name, task):
    keys = {"normalize_returns": False, "gamma": 0.9, "gae_lambda": 0.8, "learning_rate": 0.01}
    parts = Parts(run_dir, *task, name=name, num_collectors=2, replay_ingress_slot_rows=3, **keys)
    workers = [parts.trainer(), parts.server(), *parts.collectors()]
    while parts.channels.ingress[0].counts().steps_taken < 48:
        for worker in workers:
            worker.step()
    workers[2] = parts.jobs.collector(0, 1).build(parts.records.append)
    exhaust(*workers)

    assert len(rollouts) == 5
    leaf = parts.plan.schema.layout.leaves[0]
    for index, (rows, filled) in enumerate(rollouts):
        assert set(rows["version"].tolist()) == {4 * max(0, index - (name == "appo"))}
        ids = [tuple(row) for row in leaf.view(rows["state"]).tolist()]
        errors = rows["reward"] + 0.9 * ~rows["done"] * rows["next_value"] - rows["value"]
        ratios = (rows["log_prob"] - rows.get("served_log_prob", rows["log_prob"])).exp()
        for row, (env, episode, step) in enumerate(ids):
            total, weight = 0.0, 1.0
            while (env, episode, step) in ids:
                later, step = ids.index((env, episode, step)), step + 1
                weight *= min(1, ratios[later])
                total, weight = total + weight * errors[later], weight * 0.9 * 0.8
            assert abs(filled["target"][row] - rows["value"][row] - total) < 1e-4
    lives = [len(leaf.view(rows["state"])[:, 0].unique()) for rows, _ in rollouts]
    assert lives == [4, 4, 6, 4, 4]


def test_each_row_is_in_one_minibatch_of_each_epoch(run_dir, monkeypatch):
    batches, update = [], Ppo.update

    def noting(self, state, batch, noise):
        batches.append(batch.extras["serial"].tolist())
        return update(self, state, batch, noise)

    monkeypatch.setattr(Ppo, "update", noting)
    summary = launch(config(run_dir, name="ppo", mode="serial", total_steps=70))
    assert (summary["env_steps"], summary["updates"], len(batches)) == (80, 8, 8)
    epochs = [first + second for first, second in zip(batches[::2], batches[1::2], strict=True)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1])
    assert len({*epochs[0], *epochs[2]}) == 80


def test_an_interrupt_finishes_the_rollouts_updates_so_a_resume_goes_on_exactly(run_dir):
    parts = Parts(run_dir, name="appo")
    first, others = parts.trainer(), [parts.server(), *parts.collectors()]
    while first._learner.progress.updates < 5:
        exhaust(*others)
        first.step()
    exhaust(*others)
    parts.channels.enter(Phase.FINISH)
    wait_for(lambda: exhaust(first) or first.finished)
    assert next(checkpoints.readable(run_dir)).progress.updates == 8
    updaters = [t._learner.updater for t in (first, Parts(run_dir, name="appo").trainer())]
    for updater in updaters:
        assert [updater.update(done) for done in range(8, 12)] and updater.take_unmade() == 0
    torch.testing.assert_close(*(updater.snapshot() for updater in updaters), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ppo", "appo"])
def test_deterministic_equals_serial(tmp_path, name):
    keys = {"name": name, "memory": "gru", "sequence_length": 5, "num_collectors": 2}
    for mode in ("serial", "deterministic"):
        launch(config(tmp_path / mode, "counting:vector", {"mode": "NEXT_STEP"}, mode=mode, **keys))
    states = [next(checkpoints.readable(folder)).state() for folder in tmp_path.iterdir()]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.slow
def test_several_learners_outlive_a_killed_collector_and_a_killed_learner(run_dir):
    keys = {"total_steps": 10**9, "num_learners": 2, "checkpoint_interval_s": 0.5}
    with Launcher(config(run_dir, name="ppo", **keys)) as run:
        for count, name in enumerate(["collector-0", "learner"], 1):
            wait_for(lambda: checkpoints.folders(run_dir))
            os.kill(run.health()["by_name"][name]["pid"], signal.SIGKILL)
            since = run.health(lambda health, count=count: health["restarts"] == count)
            run.health(lambda health, since=since: health["updates"] > since["updates"] + 40)
        run.process.terminate()
        summary = run.finish(143)
    assert summary["restarts"] == 2 and summary["updates_skipped"] <= 8
    counting.check_rows(load_replay(run_dir), gaps=True)
