"""The adapter, against stand-ins with the conventions of Isaac Lab and mjlab."""

import pytest

from slipring import launch, load_replay
from tests.counting import check_rows
from tests.runs import config


@pytest.mark.parametrize(
    ("kwargs", "final_obs"),
    [({"final_obs": True}, True), ({"final_obs": False}, False), ({"auto_reset": False}, True)],
    ids=["compute_final_obs", "no last observation", "auto_reset=False"],
)
def test_each_convention_gives_the_right_rows(run_dir, kwargs, final_obs):
    summary = launch(config(run_dir, "counting:simulator", kwargs, mode="serial", n_step=2))
    assert len(check_rows(load_replay(run_dir), n_step=2, final_obs=final_obs)) == 4
    assert (summary["rows_skipped"] == 0) == final_obs
