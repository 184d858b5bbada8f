"""Each transition reaches the replay exactly once, whatever the rings' sizes."""

import itertools

import pytest

from slipring import launch, load_replay
from tests.counting import check_rows
from tests.runs import config, slow

SETTINGS = {
    "inference_slot_capacity": (1, 16),
    "collector_metrics_interval": (1, 10_000),
    "replay_ingress_depth": (1, 16),
    "replay_ingress_slot_rows": (1, 100_000),
}
CORNERS = [dict(zip(SETTINGS, v, strict=True)) for v in itertools.product(*SETTINGS.values())]


def check_delivery(run_dir, n_step=1, **keys):
    sizes = {"num_envs": 19, "learning_starts": 95, "total_steps": 475, "updates_per_step": 2}
    summary = launch(config(run_dir, n_step=n_step, **sizes | keys))
    batch = load_replay(run_dir)
    assert len(check_rows(batch, n_step=n_step)) == 19
    assert 475 <= len(batch) == summary["env_steps"] == summary["rows_ingested"] < 475 + 19
    assert (summary["updates"], summary["rows_lost"], summary["restarts"]) == (40, 0, 0)


@pytest.mark.parametrize("collectors", [1, 8, *map(slow, range(2, 8))])
@pytest.mark.parametrize("corner", [CORNERS[0], CORNERS[-1]], ids=["minima", "maxima"])
def test_across_processes(run_dir, collectors, corner):
    check_delivery(run_dir, num_collectors=collectors, **corner)


@pytest.mark.parametrize("index", range(1, 15))
def test_with_settings_at_opposite_ends(run_dir, index):
    keys = {"num_collectors": 1 + index % 8, "n_step": 1 + index % 3 * 5}
    check_delivery(run_dir, mode="serial", **keys, **CORNERS[index])


def test_with_the_server_as_a_thread_of_the_learner(run_dir):
    check_delivery(run_dir, num_collectors=3, n_step=3, inference_host="thread", **CORNERS[8])


@pytest.mark.parametrize(
    ("keys", "updates"),
    [
        ({"total_steps": 20}, 0),
        ({"learning_starts": 0, "n_step": 9}, 50),
        ({"learning_starts": 0, "n_step": 9, "total_steps": 8}, 2),
        ({"num_envs": 1, "total_steps": 41}, 1),
    ],
)
def test_runs_at_the_edge_of_warm_up_end(run_dir, keys, updates):
    summary = launch(config(run_dir, mode="serial", **keys))
    assert (summary["updates"], len(load_replay(run_dir))) == (updates, summary["env_steps"])
