import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipring.data import dict_to_tensordict, flatten_dict_observation, flatten_observation_groups
from slipring.data.fields import standard_fields
from slipring.data.layout import ObservationLayout, pack_columns
from slipring.data.schema import RowSchema

OBS = {
    "robot": {"qvel": torch.tensor([[3.0], [30]]), "qpos": torch.tensor([[1.0, 2], [10, 20]])},
    "command": torch.tensor([0, 5], dtype=torch.uint8),
}


def test_tensordicts_keep_leaves_and_get_one_batch_axis():
    assert dict_to_tensordict(torch.ones(2, 3), "cpu")["obs"].shape == (2, 3)
    nested = dict_to_tensordict(OBS | {"time": np.zeros(2)}, "cpu")
    assert nested.batch_size == dict_to_tensordict(nested, "cpu").batch_size == (2,)
    assert (nested["command"].dtype, nested["time"].dtype) == (torch.uint8, torch.float32)
    with pytest.raises(TypeError, match="list"):
        dict_to_tensordict([1, 2], "cpu")
    with pytest.raises(ValueError, match="num_envs"):
        dict_to_tensordict(OBS | {"odd": torch.ones(3)}, "cpu")


@pytest.mark.parametrize("obs", [OBS, dict_to_tensordict(OBS)])
@pytest.mark.parametrize(
    ("groups", "second_row"),
    [
        (None, [5, 10, 20, 30]),
        (["robot.qvel", "command"], [30, 5]),
        ("robot", [10, 20, 30]),
    ],
)
def test_groups_flatten_in_the_configured_order(obs, groups, second_row):
    assert flatten_observation_groups(obs, groups)[1].tolist() == second_row


@pytest.mark.parametrize(
    ("groups", "error", "words"),
    [
        ([], ValueError, "empty"),
        (["robot", "robot.qpos"], ValueError, "overlap"),
        (["robot.q"], KeyError, "command, name, robot.qpos, robot.qvel"),
        (["name"], TypeError, "'name' is a str"),
    ],
)
def test_bad_groups_say_why(groups, error, words):
    with pytest.raises(error, match=words):
        flatten_observation_groups(OBS | {"name": "ant"}, groups)


def test_an_observation_needs_a_tensor():
    with pytest.raises(ValueError, match="no tensors"):
        flatten_dict_observation({"name": "ant", "empty": {}})


LEAF = st.tuples(
    st.lists(st.integers(1, 3), max_size=2).map(tuple),
    st.sampled_from(["uint8", "bool", "float16", "int32", "float32", "int64"]),
)


@given(st.lists(LEAF, min_size=1, max_size=5), st.integers(1, 4))
def test_packed_fields_never_overlap_and_pad_only_to_align(leaves, action_size):
    columns = pack_columns({(f"leaf{i}",): leaf for i, leaf in enumerate(leaves)})
    layout = ObservationLayout(leaves=columns, actor=(0,), critic=(0,))
    fields = ("state", "next_state", "action", "reward", "done", "time_diff")
    schema = RowSchema(layout=layout, action_size=action_size, fields=standard_fields(fields))
    rows = torch.zeros(3, schema.nbytes, dtype=torch.uint8)

    def views(packed):
        parts = schema.unpack(packed, list).values()
        return [view for part in parts for view in (part if isinstance(part, list) else [part])]

    for number, view in enumerate(views(rows.numpy()), 1):
        view[1] = number
    for number, view in enumerate(views(rows), 1):
        assert (view[1] == torch.tensor(number).to(view.dtype)).all() and not view[::2].any()
    assert schema.nbytes - sum(view[0].nbytes for view in views(rows)) < 3 * 8
