"""Updates split over two threads. Most tests run the pieces eagerly, without libraries."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slipring.compiling import compiler, torch_internals
from slipring.compiling.dataflow import Dataflow
from slipring.compiling.pieces import split
from slipring.compiling.products import run_tiled
from slipring.compiling.side_thread import SideThread
from slipring.learner.threads import Teams, UpdateThreads
from tests.parts import filled_updater

DELAYED = {"actor_interval": 3, "batch_norm": True, "target_critics": False}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def pieces_of(updater):
    flows = [Dataflow(step.function, step.tensors) for step in updater.steps]
    return [split(flow, flows) for flow in flows]


@pytest.mark.parametrize(
    ("keys", "counts", "libraries"),
    [
        ({"normalize_observations": True}, [2], 2),
        (DELAYED, [1, 2], 2),
        ({"name": "td3", "prioritized": True}, [1, 2, 1], 3),
        ({"cost_budget": 1}, [2], 2),
        ({"name": "tests.faulty_algorithms:DrawsItsOwnNoise"}, [1], 1),
        ({"guarded": True}, [1], 1),
        ({"name": "dqn"}, [1], 1),
    ],
    ids=["sac", "delayed", "td3", "constrained", "own noise", "guarded", "dqn"],
)
def test_an_actor_is_split_from_its_critic_which_is_built_once(run_dir, keys, counts, libraries):
    task = "tasks:Shop" if keys.get("name") == "dqn" else "tasks:Ramp"
    calls = pieces_of(filled_updater(run_dir, task, **keys))
    assert [len(pieces) for pieces in calls] == counts
    assert len({piece.description for pieces in calls for piece in pieces}) == libraries


def run_eagerly(monkeypatch):
    built = {}

    def build(function, tensors, threads, library):
        built[library] = pickle.loads(pickle.dumps(function))

    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(compiler.builder, "is_intact", lambda _: False)
    monkeypatch.setattr(torch_internals, "load_library", lambda p: lambda xs: built[p](*xs))
    monkeypatch.setattr(torch_internals, "bind_library", lambda p, xs: partial(built[p], *xs))


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "td3", "prioritized": True, "normalize_observations": True},
        {"name": "flashsac", "hidden_sizes": [8]},
        {"name": "tests.faulty_algorithms:KeepsTheOldWeights", "cost_budget": 1},
    ],
    ids=["td3", "flashsac", "own"],
)
def test_the_pieces_of_an_update_make_that_update(run_dir, monkeypatch, two_threads, keys):
    run_eagerly(monkeypatch)
    plain, pieces = (filled_updater(run_dir, "tasks:Ramp", **keys) for _ in range(2))
    pieces.compile(pytest.fail)
    for done in range(6):
        plain.update(done)
        pieces.update(done)
    assert pieces.split_share and pieces.read_metrics() == plain.read_metrics()
    torch.testing.assert_close(pieces.snapshot(), plain.snapshot(), atol=0, rtol=0)


def test_a_large_update_is_left_to_one_team(run_dir, monkeypatch, two_threads):
    run_eagerly(monkeypatch)
    keys = {"hidden_sizes": [256, 256], "batch_size": 256, "precision": "fp32"}
    updater = filled_updater(run_dir, "tasks:Ramp", **keys)
    updater.compile(pytest.fail)
    assert (updater.form, updater.split_share) == ("compiled", 0)


STEP = st.tuples(st.sampled_from(["product", "copy", "scale"]), *[st.integers(0, 5)] * 3)


@given(st.lists(STEP, min_size=1, max_size=7), st.booleans())
def test_the_pieces_of_any_program_do_what_it_does(program, in_use):
    def function(*tensors):
        for kind, target, left, right in program:
            if kind == "product":
                tensors[target].copy_((tensors[left] @ tensors[right].T).tanh())
            elif kind == "copy":
                tensors[target][0].copy_(tensors[left][1])
            else:
                tensors[target].mul_(left - 2.5)
        return ()

    start = torch.randn(6, 3, 3, generator=torch.Generator().manual_seed(0))
    ours, plain = ([tensor.clone() for tensor in start] for _ in range(2))
    side = SideThread()
    with pytest.MonkeyPatch.context() as monkeypatch:
        run_eagerly(monkeypatch)
        (run,) = compiler.compile_calls([(function, ours)], side)
    function(*plain)
    side.in_use = in_use
    for _ in range(2):
        run(ours)
        function(*plain)
    side.close()
    torch.testing.assert_close(ours, plain, atol=0, rtol=0)


def test_a_change_to_one_piece_leaves_the_others_library_in_the_cache():
    def descriptions(factor):
        def function(a, b):
            a.copy_(a @ a @ a)
            b.copy_(factor * b @ b)
            return ()

        flow = Dataflow(function, [torch.ones(2, 2), torch.ones(2, 2)])
        return [piece.description for piece in split(flow, [flow])]

    (first, second), (same, other) = descriptions(2), descriptions(3)
    assert first == same and second != other


def test_statistics_that_batch_norm_changes_in_place_count_as_written():
    def function(x, mean, variance):
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
        return ()

    flow = Dataflow(function, [torch.randn(4, 2), torch.zeros(2), torch.ones(2)])
    assert {index: flow.inputs(mask) for index, mask in flow.writes.items()} == {
        1: [0, 1, 2],
        2: [0, 1, 2],
    }


def test_an_error_on_the_side_thread_reaches_the_caller():
    side = SideThread()
    side.in_use = True
    with pytest.raises(ZeroDivisionError):
        side.run(lambda: side.prepare(lambda: None), lambda: 1 / 0)


def test_built_pieces_match_eager_and_give_the_same_bits_on_one_thread_or_two(run_dir, two_threads):
    keys = DELAYED | {"hidden_sizes": [37, 37], "batch_size": 67, "precision": "fp32"}
    eager, alone, beside = (filled_updater(run_dir, "tasks:Ramp", **keys) for _ in range(3))
    for updater in (alone, beside):
        updater.compile(pytest.fail)
    for updater, teams in ((alone, Teams(1, 1)), (beside, Teams(2, 1))):
        UpdateThreads(updater.side, pin=False).use(teams)
    for done in range(600):
        for updater in (eager, alone, beside) if done < 6 else (alone, beside):
            updater.update(done)
        if done == 5:
            torch.testing.assert_close(beside.state, eager.state, atol=1e-4, rtol=1e-3)
            assert beside.read_metrics()[0] == pytest.approx(eager.read_metrics()[0], rel=1e-3)
    assert beside.split_share == 0.5
    torch.testing.assert_close(beside.state, alone.state, atol=0, rtol=0)


@given(st.tuples(*[st.integers(1, 90)] * 3), st.booleans(), st.sampled_from([(), (2,)]))
def test_a_rewritten_product_is_the_same_product(sizes, transposed, copies):
    (rows, depth, columns), generator = sizes, torch.Generator().manual_seed(0)
    left = torch.randn(*copies, rows, depth, generator=generator)
    right = torch.randn(*copies, columns, depth, generator=generator).mT
    right, bias = right if transposed else right.contiguous(), torch.arange(float(columns))

    def product():
        return torch.bmm(left, right) if copies else torch.addmm(bias, left, right)

    with torch_internals.watching_operations(run_tiled):
        rewritten = product().view(-1)
    torch.testing.assert_close(rewritten, product().view(-1), atol=1e-4, rtol=1e-4)
