import pytest
import torch

from slipring import ConfigError, TransitionBatch, launch, load_replay
from tests.runs import assert_steps_add_up, config


def demonstrations(**changes):
    fields = {name: torch.rand(30, 1) for name in ("state", "next_state", "action")}
    return TransitionBatch(**fields | {"reward": torch.ones(30), "done": torch.zeros(30)} | changes)


@pytest.mark.parametrize("saved", [False, True], ids=["a run", "a file"])
def test_a_run_starts_with_earlier_rows_once(tmp_path, run_dir, saved):
    launch(config(source := tmp_path / "earlier", mode="serial", seed=1, total_steps=60))
    earlier = load_replay(source)
    if saved:
        earlier.save(source := tmp_path / "rows.safetensors")
    for total in (100, 200):
        keys = {"initial_replay": str(source), "total_steps": total, "mode": "serial"}
        assert_steps_add_up(launch(config(run_dir, **keys), resume=True))
    batch = load_replay(run_dir)
    assert len(batch) == 260
    for name, value in earlier.items():
        assert (getattr(batch[:60], name) == value).all()


def test_demonstrations_need_only_the_fields_that_cannot_be_guessed(tmp_path, run_dir):
    demonstrations().save(tmp_path / "d")
    launch(config(run_dir, "tasks:Echo", initial_replay=str(tmp_path / "d"), mode="serial"))
    first = load_replay(run_dir)[:30]
    assert (first.time_diff == 1).all() and (first.reward == 1).all() and not first.done.any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action": torch.full((30, 1), 2.0)}, r"scaled .* to \[-1, 1\]"),
        ({"action": torch.rand(30, 2)}, r"action has shape \[30, 2\], expected \[30, 1\]"),
        ({"reward": torch.full((30,), torch.nan)}, "reward is not finite"),
        ({"next_state": None}, "it has no next_state"),
        (b"not tensors", "header"),
        (None, "No such file"),
    ],
)
def test_rows_that_do_not_fit_are_a_config_error_and_leave_no_run(
    tmp_path, run_dir, changes, words
):
    if isinstance(changes, dict):
        demonstrations(**changes).save(tmp_path / "d")
    elif changes:
        (tmp_path / "d").write_bytes(changes)
    with pytest.raises(ConfigError, match=f"training.initial_replay: .*{words}"):
        launch(config(run_dir, "tasks:Echo", initial_replay=str(tmp_path / "d")))
    assert not (run_dir / "run_config.json").exists()
