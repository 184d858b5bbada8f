"""Data-parallel learners, as real processes on gloo."""

import multiprocessing
import os
import signal

import pytest
import torch

from slipring import ConfigError, launch, load_replay
from slipring.compiling.builder import trace
from slipring.learner import compiled_step
from slipring.learner.data_parallel import Follower, Leader
from slipring.learner.replay import Shard
from slipring.learner.updater import Updater
from slipring.storage import checkpoints
from tests.counting import check_rows
from tests.parts import Parts, random_rows
from tests.runs import Launcher, config, wait_for

UPDATES = 6


def take_part(plan, rank, folder, compiles=True):
    """Leaves this rank's first batches and noise, and its state after them."""
    torch.set_num_threads(1)
    follower = Follower(plan, Shard(1, 2), folder / "meeting") if rank else None
    updater = follower.updater if rank else Leader(plan, Shard(0, 2), folder / "meeting")
    state, used, update = {}, [], updater.update

    def noting(*arguments):
        update(*arguments)
        if len(used) < UPDATES:
            used.append((updater.rows.clone(), updater._noise[rank].clone()))
            state.update({name: tensor.clone() for name, tensor in updater.state.items()})

    updater.update = noting
    if follower:
        while not follower.finished:
            follower.step()
        follower.close()
    else:
        updater.add(random_rows(plan.schema))
        # The rest give the compiled update many chances to deadlock with gloo's threads.
        for done in range(500 if compiles else UPDATES):
            if compiles and done == UPDATES // 2:
                updater.compile(pytest.fail)
            updater.update(done)
        updater.close()
    graph = trace(updater.steps[0].function, updater.steps[0].tensors).graph
    collectives = sum("all_reduce" in node.name for node in graph.nodes)
    torch.save((state, used, collectives), folder / f"{rank}.pt")


def compile_unless_second(plan, rank, folder):
    """The first learner's compiler works, and the second's does not."""

    def compile_calls(calls, side):
        assert not rank, "the compiler has crashed"
        return [lambda inputs, function=function: function(*inputs) for function, _ in calls]

    compiled_step.compile_calls = compile_calls
    if rank:
        follower = Follower(plan, Shard(1, 2), folder / "meeting")
        while not follower.finished:
            follower.step()
        follower.close()
        return follower.updater.form, int(follower.updater.state["step"])
    leader = Leader(plan, Shard(0, 2), folder / "meeting")
    leader.add(random_rows(plan.schema))
    leader.compile()
    leader.update(0)
    leader.close()
    return leader.form, int(leader.state["step"])


def test_learners_step_down_together(run_dir):
    plan = Parts(run_dir, num_learners=2).plan.learner.updater
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        found = pool.starmap(compile_unless_second, [(plan, 0, run_dir), (plan, 1, run_dir)], 1)
    assert found == [("eager", 1)] * 2


def test_two_learners_keep_the_same_weights_as_one_with_the_joined_batch(run_dir):
    plan = Parts(
        run_dir, "tasks:Ramp", normalize_observations=True, num_learners=2
    ).plan.learner.updater
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(take_part, [(plan, rank, run_dir) for rank in range(2)], chunksize=1)
    first, second = (torch.load(run_dir / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    alone = Updater(plan)
    for halves in zip(first[1], second[1], strict=True):
        assert not torch.equal(halves[0][0], halves[1][0])
        alone.rows[:], alone._noise[0] = (torch.cat(parts) for parts in zip(*halves, strict=True))
        alone.steps[0].run()
    torch.testing.assert_close(first[0], alone.state, atol=1e-5, rtol=1e-4)
    # The critics' gradients, the actor's, and each one's normaliser.
    assert (len(first[1]), first[2]) == (UPDATES, 4)


def test_two_learners_keep_the_same_batch_norm_statistics_and_reward_scale(run_dir):
    plan = Parts(run_dir, "tasks:Ramp", name="flashsac", num_learners=2).plan.learner.updater
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(take_part, [(plan, rank, run_dir, False) for rank in range(2)], chunksize=1)
    first, second = (torch.load(run_dir / f"{rank}.pt")[0] for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["returns.peak"] > 0 and first["fixed.actor.1.mean"].any()


def test_a_killed_follower_restarts_the_team_and_any_number_can_resume(run_dir):
    keys = {"prioritized": True, "n_step": 2, "replay_capacity": 10**6}
    tree = config(run_dir, num_learners=2, total_steps=10**9, checkpoint_interval_s=0.5, **keys)
    with Launcher(tree) as run:
        health = run.health(
            lambda health: health["by_name"]["learner-1"].get("replay_rows", 0) > 40
        )
        wait_for(lambda: checkpoints.folders(run_dir))
        listening = [
            c.laddr.ip
            for p in run.descendants()
            for c in p.net_connections()
            if c.status == "LISTEN"
        ]
        assert set(listening) == {"127.0.0.1"}
        os.kill(health["by_name"]["learner-1"]["pid"], signal.SIGKILL)
        run.health(lambda later: later["restarts"] and later["updates"] > health["updates"] + 300)
        run.process.terminate()
        summary = run.finish(143)
    assert "learner-1 was killed" in run.console and summary["restarts"] == 1
    batch, state = load_replay(run_dir), next(checkpoints.readable(run_dir)).state()
    assert (
        len(check_rows(batch, n_step=2, gaps=True)) == 4 and len(batch) == summary["rows_ingested"]
    )
    for shard in state["replay.priorities"][:40].view(20, 2).T:
        assert len(shard.unique()) > 10
    keys |= {"total_steps": len(batch) + 40, "mode": "serial", "num_learners": 1}
    launch(config(run_dir, **keys), resume=True)
    assert torch.equal(load_replay(run_dir).action[: len(batch)], batch.action)


def test_a_batch_that_does_not_divide_is_refused(run_dir):
    with pytest.raises(ConfigError, match="batch_size: must divide evenly among 3 learners"):
        launch(config(run_dir, num_learners=3))
