import os
import subprocess
import sys

import pytest
import torch

from slipring import launch, load_policy, load_replay
from slipring.compiling import builder, compiler
from slipring.compiling.builder import trace
from slipring.compiling.dataflow import Dataflow
from slipring.compiling.pieces import whole
from tests.parts import UPDATES, filled_updater
from tests.runs import Launcher, config, slow

KEYS = {"normalize_observations": True, "critic_obs_groups": ["robot", "pixels"]}
KEYS |= {"actor_obs_groups": ["robot"], "hidden_sizes": [16, 16]}
KEEPS_OLD = "tests.faulty_algorithms:KeepsTheOldWeights"
# Smaller products stay in float32.
BF16 = {"precision": "bf16", "hidden_sizes": [32, 32], "batch_size": 512}


def make_updater(run_dir, task="tasks:Ramp", **keys):
    return filled_updater(run_dir, task, **(KEYS if task == "tasks:Ramp" else {}) | keys)


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        slow({"precision": "fp32"}, 1e-5),
        (BF16, 4e-3),
        slow({"task": "tasks:Shop", "prioritized": True, "heads": 2, "dueling": False}, 1e-5),
    ],
    ids=["sac", "bf16", "prioritised dqn"],
)
def test_the_compiled_update_matches_the_eager_one(run_dir, keys, tolerance):
    eager, compiled = (make_updater(run_dir, **keys) for _ in range(2))
    start = eager.snapshot()
    compiled.compile(pytest.fail)
    for done in range(3):
        eager.update(done)
        compiled.update(done)
    assert compiled.read_metrics()[0] == pytest.approx(eager.read_metrics()[0], rel=10 * tolerance)
    torch.testing.assert_close(compiled.snapshot(), eager.snapshot(), atol=tolerance, rtol=1e-4)
    trained = next(name for name in start if name.endswith("0.weight"))
    assert not torch.equal(compiled.state[trained], start[trained])


@pytest.mark.parametrize(
    ("name", "as_on_a_gpu"),
    [
        ("sac", False),
        slow("td3", False),
        ("dqn", True),
        slow("sac", True),
        slow("td3", True),
    ],
)
def test_the_guarded_update_goes_through_inductor(run_dir, monkeypatch, name, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(
            "slipring.learner.compiled_step.compile_calls",
            lambda calls, side: [compiler.compile_in_process(*call) for call in calls],
        )
    eager, compiled = (filled_updater(run_dir, guarded=True, **UPDATES[name]) for _ in range(2))
    compiled.compile(pytest.fail)
    for updater in (eager, compiled):
        for done in range(4):
            updater.update(done)
            if done == 1:
                good = updater.snapshot()
                updater._spec.schema.views(updater.replay._rows)["reward"][:64] = torch.nan
        assert updater.read_metrics()[1:] == (4, 2)
        torch.testing.assert_close(
            updater.state, {k: good[k] for k in updater.state}, atol=0, rtol=0
        )
    torch.testing.assert_close(compiled.snapshot(), eager.snapshot(), atol=1e-5, rtol=1e-4)


def test_a_miscompiled_update_is_not_used(run_dir, monkeypatch):
    monkeypatch.setattr(
        "slipring.learner.compiled_step.compile_calls",
        lambda calls, side: [lambda inputs, call=call: trace(*call)(*inputs) for call in calls],
    )
    updater, told = make_updater(run_dir, name="tests.faulty_algorithms:Miscompiled"), []
    updater.compile(told.append)
    updater.update(0)
    assert "disagrees with eager PyTorch on adam.m.log_temperature" in told[0]
    assert updater.form == "eager" and updater.state["adam.m.log_temperature"] != 0


@pytest.mark.slow
def test_a_library_built_for_several_threads_is_right_with_one(run_dir):
    """It also returns an old tensor, which must keep its old value."""
    keys = {"name": KEEPS_OLD, "hidden_sizes": [256, 256], "precision": "fp32"}
    before = torch.get_num_threads()
    eager, compiled = (make_updater(run_dir, **keys) for _ in range(2))
    try:
        torch.set_num_threads(3)
        compiled.compile(pytest.fail)
        for threads in (3, 1):
            torch.set_num_threads(threads)
            for updater in (eager, compiled):
                old = updater.state["actor.0.bias"].clone()
                updater.update(0)
                assert updater.state["old"].equal(old)
                assert not updater.state["actor.0.bias"].equal(old)
            assert compiled.read_metrics()[0] == pytest.approx(eager.read_metrics()[0], rel=1e-3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {
            "atoms": 11,
            "layer_norm": True,
            "actor_interval": 2,
            "cost_budget": 1,
            "prioritized": True,
        },
        {"name": "td3", "task": "tasks:Echo", "kwargs": {"observations": "everything"}},
        {"task": "tasks:Shop", "heads": 3, "prior_scale": 1, "target": "sarsa"},
    ],
)
def test_an_update_reads_no_value_and_makes_no_tensor_on_another_device(run_dir, keys):
    """Meta tensors have no values, and refuse to mix with CPU tensors of any size."""
    # So many rows that even the first layers multiply in bfloat16.
    updater = make_updater(run_dir, **BF16 | {"batch_size": 8192}, guarded=True, **keys)
    products, outputs = [], {keys.get("atoms"), 2 if "heads" in keys else None}
    for step in updater.steps:
        nodes = trace(step.function, [tensor.to("meta") for tensor in step.tensors]).graph.nodes
        values = [node.meta["val"] for node in nodes if torch.is_tensor(node.meta.get("val"))]
        assert {value.device.type for value in values} == {"meta"}
        for node in (n for n in nodes if n.target in (torch.ops.aten.bmm.default,)):
            # Forwards or backwards, only a product with an output layer's width stays in float32.
            sides = {side for operand in node.args for side in operand.meta["val"].shape[1:]}
            wanted = torch.float32 if sides & outputs else torch.bfloat16
            products.append(wanted)
            assert node.meta["val"].dtype == wanted, sides
    assert products.count(torch.bfloat16) >= 6


def test_a_guarded_step_that_is_not_finite_changes_nothing_and_is_counted(run_dir):
    updater = make_updater(run_dir, guarded=True, prioritized=True, atoms=5)
    updater.update(0)
    before, reward = updater.snapshot(), updater._spec.schema.views(updater.replay._rows)["reward"]
    reward[:64] = torch.nan
    updater.update(1)
    after = updater.snapshot() | {"rng.cpu": before["rng.cpu"]}
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    metrics, updates, skipped = updater.read_metrics()
    assert (updates, skipped) == (2, 1) and 0 < metrics["critic_loss"] < 10


def test_the_cache_key_follows_the_computation_and_the_processor(run_dir, monkeypatch):
    def key(**keys):
        step = make_updater(run_dir, **keys).steps[0]
        return compiler.fingerprint(whole(Dataflow(step.function, step.tensors)))

    assert key() == key(learning_rate=0.5, gamma=0.5, tau=0.5, replay_capacity=7)
    keys = [key(), key(hidden_sizes=[16, 17]), key(**BF16), key(**BF16 | {"precision": "fp32"})]
    keys += [key(critic_obs_groups=["pixels", "robot"]), key(adam_betas=[0.8, 0.999])]
    monkeypatch.setattr(compiler, "processor_identity", lambda: "another")
    assert len({*keys, key()}) == 7


@pytest.mark.slow
def test_a_compiled_run_is_cached_and_resumes_eagerly_and_back(run_dir):
    def resume(steps, **keys):
        return launch(config(run_dir, "tasks:Ramp", **KEYS, total_steps=steps, **keys), resume=True)

    resume(100, compile=True, mode="deterministic")
    built = {path: path.stat().st_mtime_ns for path in compiler.cache_folder().iterdir()}
    resume(200, compile=False, mode="serial")
    assert resume(300, compile=True, mode="deterministic")["updates"] == 65
    assert built and built == {p: p.stat().st_mtime_ns for p in compiler.cache_folder().iterdir()}
    # The same three launches, all eager.
    for steps in (100, 200, 300):
        tree = config(run_dir / "eager", "tasks:Ramp", **KEYS, total_steps=steps, mode="serial")
        launch(tree, resume=True)
    state = load_replay(run_dir).state
    ours, eager = (load_policy(path)(state) for path in (run_dir, run_dir / "eager"))
    torch.testing.assert_close(ours, eager, atol=1e-3, rtol=0)
    assert eager.std() > 0.01


@pytest.mark.parametrize(
    ("cxx", "words"), [("absent", r"No C++ compiler"), slow("false", "eagerly")]
)
def test_without_a_working_compiler_the_update_runs_eagerly(run_dir, cxx, words):
    with Launcher(config(run_dir, compile="auto"), env=os.environ | {"CXX": cxx}) as run:
        assert run.finish()["updates"] == 40
    assert words in run.console


def test_a_warm_start_does_not_import_the_compiler():
    code = """
import sys, torch
from slipring.compiling.compiler import Dataflow, fingerprint, whole
fingerprint(whole(Dataflow(lambda x: (x.add_(x @ x),), [torch.ones(1, 1)])))
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_damaged_library_is_built_again(run_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    call = (lambda x: (x + 1,), [torch.ones(2)])
    library = compiler.cache_folder() / f"{compiler.fingerprint(whole(Dataflow(*call)))}.so"
    builder.build(*call, 1, library)
    good = library.read_bytes()
    for content in (b"", good[:-1] + bytes([good[-1] ^ 1]), good[: len(good) // 2]):
        library.write_bytes(content)
        assert not builder.is_intact(library)

    def build_again(_):
        library.write_bytes(good)

    monkeypatch.setattr(builder.one_off, "call", build_again)
    (run,) = compiler.compile_calls([call])
    assert run([torch.ones(2)])[0].tolist() == [2, 2] and builder.is_intact(library)


def test_without_one_of_torchs_private_names_the_update_runs_eagerly(run_dir, monkeypatch):
    monkeypatch.delattr(torch.utils._python_dispatch, "TorchDispatchMode")
    updater, told = make_updater(run_dir), []
    updater.compile(told.append)
    assert "has no torch.utils._python_dispatch:TorchDispatchMode), so it runs eagerly" in told[0]
    assert (updater.form, updater.update(0)) == ("eager", 1)
