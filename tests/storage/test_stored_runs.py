"""Runs that released versions stored, and resuming from a run's own config."""

import json
import shutil

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

from slipring import ConfigError, launch, load_policy, load_replay
from slipring.cli.launch_runtime import main
from slipring.configs.schema import KEYS
from slipring.storage import checkpoints, config_migrations
from slipring.storage.run_config import load_run_config
from slipring.tools.export import export
from tests.counting import check_rows
from tests.runs import ROOT, config
from tests.tasks import Echo

STORED = sorted((ROOT / "tests/storage/stored").glob("version-?"))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, run_dir):
    return shutil.copytree(request.param, run_dir)


def test_a_run_of_each_format_loads_exports_and_resumes(stored):
    expected = json.loads((stored / "expected.json").read_text())
    assert len(check_rows(batch := load_replay(stored), n_step=2)) == 4 and len(batch) == 60
    actions = load_policy(stored)({"x": torch.tensor(expected["x"])})
    torch.testing.assert_close(actions, torch.tensor(expected["actions"]))
    export(stored, path := stored / "policy.onnx")
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"x": np.float32(expected["x"])})
    np.testing.assert_allclose(exported, expected["actions"], atol=1e-5)
    summary = launch(stored, ["training.total_steps=100"], resume=True)
    assert (summary["env_steps"], summary["updates"], summary["rows_lost"]) == (100, 15, 0)


def test_no_key_of_a_stored_run_rests_on_todays_default(stored):
    """A new key needs its entry in `BEFORE_THE_KEY`."""
    manifest = next(checkpoints.readable(stored)).manifest
    assert config_migrations.config_values(manifest).keys() == KEYS.keys()


def test_a_key_can_be_renamed(stored, monkeypatch):
    path = stored / "run_config.json"
    path.write_text(path.read_text().replace('"n_step"', '"lookahead"'))
    monkeypatch.setitem(config_migrations.RENAMED, "algo.lookahead", "algo.n_step")
    assert load_run_config(stored).algo.n_step == 2


def test_a_key_that_is_not_set_on_a_resume_takes_the_stored_value(run_dir):
    keys = {"mode": "serial", "gamma": 0.5, "learning_rate": 0.02, "stop_at_return": 99}
    launch(config(run_dir, "tasks:Echo", {"limit": 4}, **keys))
    tree = {"env": {"factory": "tests.tasks:Echo"}, "training": {"run_dir": run_dir}}
    found = load_run_config(tree, ["algo.tau=0.1", "training.stop_at_return=null"], resume=True)
    assert (found.algo.gamma, found.algo.learning_rate, found.env.kwargs) == (
        0.5,
        0.02,
        {"limit": 4},
    )
    assert (found.algo.tau, found.training.stop_at_return) == (0.1, None)
    assert load_run_config(tree).algo.gamma == 0.99


@pytest.mark.parametrize("kind", ["lambda", "registered id", "text like syntax", "damaged"])
def test_a_run_directory_is_a_config(run_dir, tmp_path, kind):
    tree = config(run_dir, "tasks:Echo", {"constant": 2.0}, mode="serial")
    if kind == "lambda":
        tree["env"] = {"factory": lambda size: Echo(constant=size[0]), "kwargs": {"size": (2.0,)}}
    elif kind == "registered id":
        gymnasium.register("Once-v0", "tests.tasks:Echo", kwargs={"constant": 2.0})
        tree["env"] = {"id": "Once-v0"}
    elif kind == "text like syntax":
        tree["env"]["kwargs"]["limit"] = "\\${not a key}"
    launch(tree)
    gymnasium.registry.pop("Once-v0", None)
    if kind == "damaged":
        (run_dir / "run_config.json").write_text("{")
    moved = run_dir.rename(tmp_path / "moved")
    assert main(["--config", str(moved), "--resume", "training.total_steps=240"]) == 0
    assert load_replay(moved).reward.tolist() == [2] * 240
    gymnasium.registry.pop("Once-v0", None)


def test_a_runs_config_starts_another_run_but_never_overwrites_it(run_dir, tmp_path):
    launch(config(run_dir, mode="serial"))
    with pytest.raises(ConfigError, match=rf"^{run_dir}: training.run_dir: .* already holds a run"):
        launch(run_dir)
    launch(run_dir, {"training.run_dir": tmp_path / "again"})
    assert load_replay(tmp_path / "again").action.equal(load_replay(run_dir).action)
