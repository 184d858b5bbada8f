import json

import gymnasium
import pytest
import torch

from slipring import ConfigError, launch, load_replay
from slipring.compiling.binding import bind
from slipring.compiling.builder import trace
from slipring.envs import tensor_tasks
from slipring.mdp import ComponentEnv, ComponentError, MdpComponent
from slipring.mdp.functions import identity
from tests import walk
from tests.runs import config


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_resets_and_logs_are_as_worked_out_by_hand(compiled):
    env = walk.make(2)
    if compiled:
        env.compile()
        assert env._compiled
    assert env.reset(seed=0)[0]["near"].tolist() == [[0], [1]]
    steps = [env.step(torch.tensor([[2.0], [5.0]])) for _ in range(3)]
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    # The second walker passes 1010 in its second step, and starts again from 1001.
    assert [o["raw"].flatten().tolist() for o in observations] == [
        [1002, 1006],
        [1004, 1001],
        [1000, 1006],
    ]
    assert [r.tolist() for r in rewards] == [[2, 5], [2 - 2, 5 - 12.5], [2 - 2, 5]]
    assert [t.tolist() for t in terminated] == [[False, False], [False, True], [False, False]]
    assert [t.tolist() for t in truncated] == [[False, False], [False, False], [True, False]]
    assert infos[1]["final_obs"]["raw"][1] == 1011 and infos[2]["final_obs"]["near"][0] == 6
    assert infos[1]["cost"].tolist() == [4, 25]
    assert {name: value.item() for name, value in infos[1]["log"].items()} == {
        "reward/effort": -7.25,
        "reward/progress": 3.5,
        "termination/far": 0.5,
        "evaluation/far": 1007.5,
        "failed/far": 0.5,
        "failed": 0.5,
    }
    if compiled:
        with pytest.raises(ComponentError, match=r"action changed from .* it must keep its shape"):
            env.step(torch.ones(2, 1, dtype=torch.float64))


def test_two_fields_that_start_as_one_tensor_stay_two_in_a_graph():
    zeros = torch.zeros(2)
    graph = trace(lambda now, before: (now - before,), [zeros, zeros])
    assert graph(torch.ones(2), zeros)[0].tolist() == [1, 1]


@pytest.mark.parametrize("task", tensor_tasks.TASKS)
def test_all_components_trace_as_one_graph_that_reads_no_value(task):
    env = tensor_tasks.TASKS[task](gymnasium.spec(task), 3, {}, "cpu")
    function, tensors = bind(env._graph, env._arguments(None))
    hollow = [tensor.to("meta") for tensor in tensors]
    assert all(output.is_meta for output in trace(function, hollow)(*hollow))


def test_overrides_reach_the_rows_and_every_term_the_metrics(run_dir):
    tree = config(run_dir, "walk:make", mode="serial", cost_budget=1)
    tree["env"]["components"] = {"progress": {"weight": -2}, "termination": {"far": {"limit": 1e9}}}
    launch(tree, ["env.components.effort.weight=0", "env.components.near.origin=990"])
    batch = load_replay(run_dir)
    torch.testing.assert_close(batch.reward, 2 * (6 + 4 * batch.action[:, 0]), atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.cost, batch.reward.square() / 4, atol=1e-2, rtol=0)
    assert not batch.done.any() and torch.equal(batch.state["near"], batch.state["raw"] - 990)
    line = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert 8 < line["env/reward/progress"] < 16 and line["env/reward/effort"] == 0
    assert {"env/evaluation/far", "env/failed/far", "env/termination/far", "env/cost"} < line.keys()


@pytest.mark.parametrize(
    ("task", "override", "words"),
    [
        (
            "walk:make",
            "efort.weight=1",
            "env.components.efort: no such component; the nearest is effort",
        ),
        ("walk:make", "effort.wieght=1", "env.components.effort: .*no parameter 'wieght'"),
        ("walk:make", "effort=1", "expected constants by name"),
        ("walk:make", "far.limit=1", "write termination.far or evaluation.far"),
        ("walk:make", "near.origin=[1,2]", "cannot replace"),
        ("tasks:Echo", "effort.weight=1", "not built from components"),
    ],
)
def test_a_bad_override_is_refused_by_name(run_dir, task, override, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir, task), [f"env.components.{override}"])


def change(now, before):
    return (now - before).abs()[:, 0]


@pytest.mark.slow
def test_compiled_equals_eager_where_two_fields_start_as_one_tensor():
    def rewards(compiled):
        task = gymnasium.make("Pendulum-v1").unwrapped
        physics = tensor_tasks.TensorPhysics(torch.add, (0.0,), task, 2, "cpu")
        physics.reset = lambda mask: None
        bound = {"now": "state", "before": "previous"}
        env = ComponentEnv(
            physics,
            observations=MdpComponent(identity, {"x": "state"}),
            rewards={"rate": MdpComponent(change, bound, {"weight": -1})},
        )
        assert physics.context.state is physics.context.previous
        if compiled:
            env.compile(pytest.fail)
        return [env.step(torch.tensor([[1.0], [size]]))[1].tolist() for size in (2.0, 0.5)]

    assert rewards(compiled=True) == rewards(compiled=False) == [[-1, -2], [-1, -0.5]]
