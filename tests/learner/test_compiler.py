import os
import subprocess
import sys

import pytest
import torch

from slipring import launch, load_policy
from slipring.learner import compiler
from slipring.learner.replay import Replay
from slipring.learner.updater import Updater
from tests.parts import Parts
from tests.runs import Launcher, config

KEYS = {"normalize_observations": True, "critic_obs_groups": ["robot", "pixels"]}
KEYS |= {"actor_obs_groups": ["robot"], "hidden_sizes": [16, 16]}


def make_updater(run_dir, device="cpu", **keys):
    plan = Parts(run_dir, "tasks:Ramp", **KEYS | keys).plan
    return Updater(plan.algorithm, plan.schema, 8, device, 0), plan.schema


def random_replay(schema):
    torch.manual_seed(0)
    rows, replay = (
        torch.zeros(64, schema.nbytes, dtype=torch.uint8),
        Replay(64, schema.nbytes, "cpu"),
    )
    for part in schema.unpack(rows, list).values():
        for view in part if isinstance(part, list) else [part]:
            view.copy_(torch.rand(view.shape) * 3 - (0.5 if view.dtype == torch.bool else 0))
    replay.add(rows)
    return replay


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 4e-3)])
def test_the_compiled_update_matches_the_eager_one(run_dir, precision, tolerance):
    (eager, schema), (compiled, _) = (make_updater(run_dir, precision=precision) for _ in range(2))
    replay, start = random_replay(schema), eager.snapshot()
    compiled.compile()
    for _ in range(3):
        eager.update(replay)
        compiled.update(replay)
    assert compiled.read_metrics() == pytest.approx(eager.read_metrics(), rel=10 * tolerance)
    torch.testing.assert_close(compiled.snapshot(), eager.snapshot(), atol=tolerance, rtol=1e-4)
    assert not torch.equal(compiled.state["actor.0.weight"], start["actor.0.weight"])


def test_a_library_built_for_several_threads_is_right_with_one(run_dir):
    keys, before = {"hidden_sizes": [256, 256]}, torch.get_num_threads()
    (eager, schema), (compiled, _) = (make_updater(run_dir, **keys) for _ in range(2))
    replay = random_replay(schema)
    try:
        torch.set_num_threads(3)
        compiled.compile()
        for threads in (3, 1):
            torch.set_num_threads(threads)
            eager.update(replay)
            compiled.update(replay)
            assert compiled.read_metrics() == pytest.approx(eager.read_metrics(), rel=1e-3)
    finally:
        torch.set_num_threads(before)


def test_the_update_reads_no_value_and_makes_no_tensor_on_another_device(run_dir):
    """Meta tensors have no values, and refuse to mix with CPU tensors of any size."""
    updater, _ = make_updater(run_dir, precision="bf16")
    tensors = [tensor.to("meta") for tensor in updater.tensors]
    nodes = compiler.trace(updater.function, tensors).graph.nodes
    values = [node.meta["val"] for node in nodes if torch.is_tensor(node.meta.get("val"))]
    assert {value.device.type for value in values} == {"meta"}
    products = [node.meta["val"].dtype for node in nodes if "bmm" in node.name]
    assert set(products) == {torch.bfloat16}


def test_the_cache_key_follows_the_computation_and_the_processor(run_dir, monkeypatch):
    def key(**keys):
        updater, _ = make_updater(run_dir, **keys)
        return compiler.fingerprint(updater.function, updater.tensors)

    assert key() == key(learning_rate=0.5, gamma=0.5, tau=0.5, replay_capacity=7)
    keys = [key(), key(hidden_sizes=[16, 17]), key(precision="bf16")]
    keys += [key(critic_obs_groups=["pixels", "robot"])]
    monkeypatch.setattr("slipring.algorithms.adam.BETAS", (0.8, 0.999))
    keys += [key()]
    monkeypatch.setattr(compiler, "processor_identity", lambda: "another")
    assert len({*keys, key()}) == 6


def test_a_compiled_run_is_cached_and_resumes_eagerly_and_back(run_dir):
    def resume(steps, **keys):
        return launch(config(run_dir, "tasks:Ramp", **KEYS, total_steps=steps, **keys), resume=True)

    resume(100, compile=True)
    built = {path: path.stat().st_mtime_ns for path in compiler.cache_folder().iterdir()}
    resume(200, compile=False, mode="serial")
    assert resume(300, compile=True)["updates"] == 65
    assert built and built == {p: p.stat().st_mtime_ns for p in compiler.cache_folder().iterdir()}
    assert (
        load_policy(run_dir)({"robot": {"qpos": torch.ones(1, 2), "qvel": torch.ones(1)}}).abs() < 1
    )


@pytest.mark.parametrize(("cxx", "words"), [("absent", r"No C++ compiler"), ("false", "eagerly")])
def test_without_a_working_compiler_the_update_runs_eagerly(run_dir, cxx, words):
    with Launcher(config(run_dir, compile="auto"), env=os.environ | {"CXX": cxx}) as run:
        assert run.finish()["updates"] == 40
    assert words in run.console


def test_a_warm_start_does_not_import_the_compiler():
    code = """
import sys, torch
from slipring.learner.compiler import fingerprint
fingerprint(lambda x: x.add_(1), [torch.ones(1)])
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
