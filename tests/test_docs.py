"""The manual's examples run, shortened. Blocks marked `bash` or `text` are only for reading."""

import re
import runpy
import shlex
import sys

import gymnasium
import pytest
import yaml

import slipring
from slipring.cli import launch_runtime, main
from slipring.configs import loader
from slipring.configs.preset_files import preset_names
from slipring.configs.tree import dotted_values
from slipring.storage import checkpoints
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]
OFF_POLICY = ["algo.learning_starts=200", "algo.batch_size=8", "algo.replay_capacity=1000"]
ON_POLICY = ["algo.rollout_steps=16", "algo.minibatches=2", "algo.epochs=1"]
SHORT = [
    "algo.hidden_sizes=8",
    "training.total_steps=300",
    "training.compile=false",
    "training.mode=serial",
    "training.device=cpu",
]


def shortened(source, keys, *inherited):
    keys = list(keys)
    on_policy = loader.load_config(source, keys, *inherited).algo.name in ("ppo", "appo")
    return loader.load_config(
        source, [*keys, *SHORT, *(ON_POLICY if on_policy else OFF_POLICY)], *inherited
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setattr(
        "slipring.storage.run_config.load_config",
        shortened,
    )
    text = page.read_text()
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            (tmp_path / named[1]).write_text(block)
        elif kind == "python":
            exec(block, {})
        elif kind == "yaml":
            assert dotted_values(yaml.safe_load(block))
        for line in block.splitlines() if kind == "sh" else ():
            run(*shlex.split(line, comments=True), monkeypatch=monkeypatch)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def run(program, *words, monkeypatch):
    if program == "python":
        monkeypatch.setattr(sys, "argv", [*words[words[0] == "-m" :]])
        if words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__")
        else:
            runpy.run_path(str(ROOT / words[0]), run_name="__main__")
    else:
        assert {"launch-runtime": launch_runtime, "slipring": main}[program].main(words) == 0


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_trains_and_is_in_the_manual(name, run_dir):
    if name == "taxi" and "Taxi-v4" not in gymnasium.registry:
        pytest.skip("needs Gymnasium 1.3")
    if module := {"fetch-reach": "gymnasium_robotics", "pong-ale": "ale_py"}.get(name):
        pytest.importorskip(module)
    config = shortened(name, ["algo.num_envs=4", f"training.run_dir={run_dir}"])
    summary, spaces = slipring.launch(config), slipring.load_policy(run_dir).spec.actions
    algo = next(checkpoints.readable(run_dir)).config.algo
    due = 10 if algo.name == "ppo" else algo.updates_per_step * 100 // 4
    assert (summary["updates"], summary["episodes_dropped"], summary["rows_lost"]) == (due, 0, 0)
    assert slipring.load_replay(run_dir).action.shape[1] == spaces.size
    assert f"`{name}`" in (ROOT / "docs/algorithms.md").read_text()
