import shutil
import subprocess
import sys
import zipfile

import pytest

from slipring.cli.launch_runtime import main
from slipring.configs.preset_files import preset_names
from tests.runs import ROOT


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"env:\n  id: Pendulum-v1\nalgo:\n  gamma: nan\n", "algo.gamma: expected a finite"),
        (b"env:\n\tid: Pendulum-v1\n", "line 2 ('id: Pendulum-v1'): a tab"),
        (b"env:\n  id: a\n  id: b\n", "env.id: duplicate key"),
        (b'env:\n  "i\\ed": a\n', "env.i\\x1bd: unknown key; the nearest valid key is env.id"),
        ("env:\n  id: a\n".encode("utf-16"), "is not UTF-8"),
        (b"env:\n  id: CartPole-v1\nalgo:\n  name: sac", "algo.name: sac needs a bounded Box"),
        (b"env:\n  id: Pendulum-v1\nalgo:\n  heads: 2", "algo.heads: is for dqn, and this is sac"),
        (b"env:\n  id: Pendulum-v1\ntraining:\n  num_collectors: 9", "training.num_collectors: 9"),
        (b"env:\n  id: Pendulum-v1\ntraining:\n  device: cuda:99", "training.device: cuda:99"),
        (b"env:\n  id: Pendulum-v1\ntraining:\n  run_dir: bad.yaml/x", "training.run_dir: cannot"),
    ],
)
def test_a_bad_config_exits_2_with_one_message_and_starts_nothing(tmp_path, capfd, content, words):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert main(["--config", "bad.yaml"]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert message.startswith(f"launch-runtime: bad.yaml: {words}")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, capfd):
    assert main(["algo.replay_capacity=1e7", "--config", "pendulum", "--dry-run"]) == 0
    text = capfd.readouterr().out
    assert "rows of 40 bytes" in text and "381.5 MiB  algo.replay_capacity" in text
    assert not list(tmp_path.iterdir())


def test_the_wheel_trains_a_preset_and_a_local_environment(tmp_path):
    source = tmp_path / "source"
    for name in ("slipring", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    shutil.rmtree(source)
    (tmp_path / "mine.py").write_text(
        "import gymnasium, slipring\n"
        "assert '/site/' in slipring.__file__\n"
        "def make(g): return gymnasium.make('Pendulum-v1', g=g)\n"
    )
    overrides = ["env.id=null", "env.factory=mine:make", "env.kwargs.g=5", "training.compile=false"]
    command = ["-P", "-m", "slipring.cli.launch_runtime", "--config", "pendulum", *overrides]
    subprocess.run(
        [sys.executable, *command, "training.total_steps=1040"],
        env={"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 1


@pytest.mark.parametrize("env", [{"factory": "__main__:Mine"}, {"id": "Mine-v0"}])
def test_a_script_with_its_own_environment_needs_no_main_guard(tmp_path, env):
    (tmp_path / "train.py").write_text(f"""
import gymnasium, slipring
from gymnasium.envs.classic_control import PendulumEnv

class Mine(PendulumEnv):
    def step(self, action):
        return super().step(action)[0], 7.0, True, False, {{}}

gymnasium.register("Mine-v0", "__main__:Mine")
training = dict(total_steps=80, compile=False)
print(slipring.launch(dict(env={env}, training=training))["mean_return"])
""")
    result = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert result.stdout == "7.0\n", result.stderr


def test_help_lists_the_presets(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert {*preset_names()} <= {*capsys.readouterr().out.replace(",", " ").split()}
