"""Run by `make cluster-test`."""

import os
import signal
import time

import pytest

from slipring import load_replay
from slipring.ipc.pacing import LEAD
from tests.cluster.network import ADDRESS, cluster
from tests.counting import check_rows
from tests.runs import Launcher, config, is_alive

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def network():
    with cluster() as network:
        network.add_node()
        network.add_node()
        yield network


def collecting(health):
    """The hosts on which a collector is at work."""
    return {
        p["node"]
        for p in health["processes"]
        if (p["role"], p["state"]) == ("collector", "running")
    }


@pytest.mark.slow
def test_pendulum_learns(run_dir, network):
    keys = {
        "hidden_sizes": [64, 64],
        "batch_size": 128,
        "name": "sac",
        "learning_rate": 0.004,
        "tau": 0.03,
        "gamma": 0.97,
    }
    keys |= {"num_envs": 8, "updates_per_step": 3, "learning_starts": 800, "total_steps": 40_000}
    tree = config(run_dir, "tasks:Echo", address=ADDRESS, stop_at_return=-200, **keys)
    with Launcher(tree | {"env": {"id": "Pendulum-v1"}}, env=network.env) as run:
        summary = run.finish(seconds=240)
    assert summary["mean_return"] > -200 and "on 2 nodes" in run.console
    assert (summary["rows_lost"], summary["restarts"]) == (0, 0)
    assert summary["updates"] == 3 * (summary["env_steps"] - 800) // 8
    assert len(load_replay(run_dir)) == summary["env_steps"]


def test_recurrent_appo_trains_on_whole_rollouts_from_nodes_that_follow_a_curriculum(
    run_dir, network
):
    keys = {"name": "appo", "memory": "gru", "sequence_length": 5, "num_envs": 8}
    tree = config(run_dir, "tunable:Tunable", address=ADDRESS, total_steps=800, **keys)
    with Launcher(tree, "env.curriculum.level={0: 0, 1000: 1000}", env=network.env) as run:
        summary = run.finish(seconds=120)
    assert (summary["updates"], summary["updates_skipped"], summary["rows_lost"]) == (40, 0, 0)
    assert summary["rows_ingested"] == 800 and "on 2 nodes" in run.console
    assert load_replay(run_dir).reward[-80:].tolist() == [pytest.approx(720)] * 80


def test_a_killed_relay_is_replaced_and_its_rows_in_flight_are_counted(run_dir, network):
    tree = config(run_dir, kwargs={"step_s": 0.02}, address=ADDRESS, total_steps=10**9, num_envs=8)
    with Launcher(tree, env=network.env) as run:
        before = run.health(lambda health: health["updates"] > 0 and len(collecting(health)) == 2)
        os.kill(before["by_name"]["relay"]["pid"], signal.SIGKILL)
        since = run.health(lambda health: health["by_name"]["relay"]["restarts"] == 1)
        run.health(lambda health: health["updates"] > since["updates"] + 100)
        run.process.terminate()
        summary = run.finish(143)
    batch = load_replay(run_dir)
    assert len(check_rows(batch)) > 8 and len(batch) == summary["rows_ingested"]
    # All of the credit, and perhaps steps that were known to be taken but had not arrived.
    assert 8 * LEAD <= summary["rows_lost"] <= 2 * 8 * LEAD


@pytest.mark.slow
def test_rows_arrive_once_as_nodes_die_are_cut_off_and_freeze(run_dir, network):
    keys = {"total_steps": 10**9, "n_step": 2, "replay_capacity": 10**6, "num_envs": 8}
    tree = config(run_dir, kwargs={"step_s": 0.002}, address=ADDRESS, **keys)

    def goes_on(hosts):
        health = run.health(lambda health: collecting(health) == hosts, seconds=150)
        return run.health(lambda later: later["updates"] > health["updates"] + 50)

    with Launcher(tree, env=network.env) as run:
        goes_on({"host-2", "host-3"})
        network.kill(2)
        goes_on({"host-3"})
        network.add_node()
        goes_on({"host-3", "host-4"})
        network.connect(3, False)
        cut_at = time.monotonic()
        goes_on({"host-4"})
        time.sleep(max(0.0, cut_at + 20 - time.monotonic()))
        network.connect(3, True)
        goes_on({"host-3", "host-4"})
        # Ray sees nothing wrong with this node, just as when a connection is left half open.
        (frozen := network.actor(4)).suspend()
        goes_on({"host-3"})
        goes_on({"host-3", "host-4"})
        assert not is_alive(frozen)
        run.process.terminate()
        summary = run.finish(143)
    assert "(host-2) was lost" in run.console and "(host-3) does not answer" in run.console
    assert "(host-4) was lost: it left a call open" in run.console
    batch = load_replay(run_dir)
    # No row is repeated, and no environment lacks any but its last.
    assert len(check_rows(batch, n_step=2)) == 8 + 4 * summary["restarts"]
    assert len(batch) == summary["rows_ingested"] and summary["restarts"] in (2, 3)
    # A node has credit for LEAD steps of its 4 environments, and windows that hold one more.
    assert 0 < summary["rows_lost"] <= summary["restarts"] * 4 * (LEAD + 2)
