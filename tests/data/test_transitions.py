import pytest
import torch

from slipring import Transition, TransitionBatch
from slipring.data import dict_to_tensordict, filter_batch_by_bootstrap_mask
from slipring.data.fields import FIELDS, OBSERVED


def full_fields():
    """Every field, with its row's number in each value."""
    shapes = {"d": 2, "A": 3, "next A": 3, "candidate size": 2, "K": 2}
    rows, values = torch.arange(4), {}
    for name, field in FIELDS.items():
        if field["source"] in OBSERVED:
            values[name] = dict_to_tensordict({"robot": {"qpos": rows[:, None].float()}})
        else:
            shape = [shapes[dim] for dim in field["dims"]]
            stamped = rows.view(-1, *[1] * len(shape)).expand(4, *shape)
            values[name] = stamped.to(getattr(torch, field["dtype"]))
    return values | {"bootstrap_mask": torch.tensor([[1, 0], [0, 1], [1, 1], [0, 1]]).bool()}


def test_a_bandit_row_is_terminal_and_costs_no_optional_field():
    row = Transition(state=torch.ones(3), action=torch.ones(1), reward=torch.tensor(2.0))
    assert (row.done.item(), row.truncated.item(), len(row)) == (True, False, 1)
    assert [name for name, _ in row.items()] == ["state", "action", "reward", "done", "truncated"]


def test_moving_gives_a_new_object_with_every_field_moved():
    batch = TransitionBatch(**full_fields())
    moved = batch.to("meta")
    assert (batch.device.type, moved.device.type) == ("cpu", "meta")
    assert {name: value.device.type for name, value in moved.items()} == dict.fromkeys(
        FIELDS, "meta"
    )


def test_selection_takes_the_same_rows_of_every_field():
    batch = TransitionBatch(**full_fields())
    row, rows = batch[2], batch[torch.tensor([3, 1])]
    assert isinstance(row, Transition) and row.state["robot", "qpos"].tolist() == [2]
    assert (len(batch[1:]), len(rows), rows.cost.tolist()) == (3, 2, [3, 1])
    assert rows.next_available_actions[:, 0, 0].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("reward", (4, 1)),
        ("done", (4, 1)),
        ("weight", (3,)),
        ("action", (4,)),
        ("next_action", (4, 5)),
        ("curr_unavailable_actions_mask", (4, 2)),
        ("next_state", (4, 9)),
    ],
)
def test_a_wrong_shape_is_refused_by_name(name, shape):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        TransitionBatch(**full_fields() | {name: torch.zeros(shape)})


def test_filtering_by_head_keeps_every_field():
    kept = filter_batch_by_bootstrap_mask(TransitionBatch(**full_fields()), 0)
    assert kept.time_diff.tolist() == [0, 2]
    assert set(dict(kept.items())) == set(FIELDS)
    with pytest.raises(ValueError, match="no bootstrap_mask"):
        filter_batch_by_bootstrap_mask(
            TransitionBatch(**full_fields() | {"bootstrap_mask": None}), 0
        )


def test_extras_go_with_their_rows_through_selection_and_a_file(tmp_path):
    batch = TransitionBatch(**full_fields(), extras={"advantage": torch.arange(8.0).view(4, 2)})
    batch[1:3].save(tmp_path / "rows")
    assert TransitionBatch.load(tmp_path / "rows")[1].extras["advantage"].tolist() == [4, 5]
    with pytest.raises(ValueError, match=r"^advantage has shape \[3\]"):
        TransitionBatch(**full_fields(), extras={"advantage": torch.zeros(3)})
