import codecs
import subprocess
import sys

import numpy as np
import pytest
from omegaconf import OmegaConf

from slipring.configs import Config, ConfigError, EnvConfig
from slipring.configs.loader import load_config
from slipring.configs.preset_files import preset_names

CLEAN = """\
env:
  id: Pendulum-v1
algo:
  replay_capacity: 1000000
  learning_rate: 0.0003
  hidden_sizes: [64, 64]
training:
  seed: 10
  device: cuda
  compile: false
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "task.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1000000", "1e6"),
        ("1000000", "1.0E+6"),
        ("1000000", "1_000_000"),
        ("0.0003", "3e-4"),
        ("0.0003", ".0003"),
        ("seed: 10", "seed: 010"),
        ("seed: 10", "seed: '10'"),
        ("seed: 10", "seed: ${oc.env:SLIPRING_TEST_UNSET,'10'}"),
        ("0.0003", "'3e-4'"),
        ("cuda", "CUDA"),
        ("cuda", "' Cuda '"),
        ("false", "off"),
        ("false", "'False'"),
        ("[64, 64]", "\n    - 64\n    - 64"),
        ("[64, 64]", "[&width 64, *width]"),
        ("env:", "\ufeffenv:"),
        ("\n", "\r\n"),
        ("\n", "  # é\n"),
    ],
)
def test_a_config_as_people_type_it_equals_the_clean_one(load, old, new):
    clean = load(CLEAN)
    assert (clean.algo.replay_capacity, clean.algo.learning_rate) == (1_000_000, 0.0003)
    assert load(CLEAN.replace(old, new)) == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.0003", "nan", ["algo.learning_rate", "finite"]),
        ("0.0003", ".nan", ["algo.learning_rate", "finite"]),
        ("0.0003", ".inf", ["algo.learning_rate", "finite"]),
        ("0.0003", "0", ["algo.learning_rate", "above 0"]),
        ("1000000", "1.5", ["algo.replay_capacity", "whole number", "1.5"]),
        ("1000000", "1,000,000", ["algo.replay_capacity", "whole number"]),
        ("1000000", "???", ["algo.replay_capacity", "Missing"]),
        ("1000000", "${algo.nothing}", ["algo.replay_capacity", "algo.nothing"]),
        ("false", "2", ["training.compile", "auto or true or false"]),
        ("  seed", "\tseed", ["line 8", "seed", "tab"]),
        ("  seed: 10", "  seed: 10\n  seed: 3", ["training.seed", "duplicate", "8 and 9"]),
        ("  id: ", "  id:\xa0a\n  factory: ", ["line 2", "no-break space"]),
        ("learning_rate", "lerning_rate", ["algo.lerning_rate", "algo.learning_rate"]),
        ("  seed: 10", "  gamma: 0.9", ["training.gamma", "algo.gamma"]),
        ("training:", "trainig:", ["trainig", "is training"]),
        ("  seed: 10", "  inference_transport: x", ["training.collector_tensor_device"]),
        ("  replay_capacity: 1000000", "  batch_size: null", ["algo.batch_size", "null"]),
        ("  id: Pendulum-v1\n", "", ["env.id", "missing"]),
        ("  id:", "  factory: a:b\n  id:", ["env.factory", "env.id"]),
        ("[64, 64]", "[64, 64", ["line"]),
        ("Pendulum-v1", "!!python/object/apply:os.getpid []", ["line 2", "constructor"]),
        ("[64, 64]", "[" * 5000, ["nested", "16"]),
        ("[64, 64]", "&a [*a]", ["nested", "16"]),
        ("env:", "#" * 70_000 + "\nenv:", ["64 KiB"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_config_names_file_key_and_cause(load, old, new, words):
    with pytest.raises(ConfigError) as caught:
        load(CLEAN.replace(old, new))
    assert all(word in str(caught.value) for word in ["task.yaml", *words]), caught.value
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("content", [CLEAN.encode("utf-16"), codecs.BOM_UTF8 + b"env: \xe9"])
def test_another_encoding_is_refused(load, content):
    with pytest.raises(ConfigError, match=r"task\.yaml.*save it as UTF-8"):
        load(content)


@pytest.mark.parametrize(
    ("first", "level"), [("&k0 [0, 0]", "&k{i} [*k{j}, *k{j}, *k{j}]"), ("x", "'{ref}{ref}{ref}'")]
)
def test_a_file_that_expands_without_bound_is_refused(load, first, level):
    levels = [level.format(i=i, j=i - 1, ref=f"${{.k{i - 1}}}") for i in range(1, 12)]
    kwargs = "".join(f"    k{i}: {value}\n" for i, value in enumerate([first, *levels]))
    with pytest.raises(ConfigError, match="limit"):
        load(f"env:\n  id: a\n  kwargs:\n{kwargs}")


def test_overrides_apply_in_order_and_interpolations_follow_them(load):
    config = load(
        CLEAN + "  replay_ingress_slot_rows: ${algo.num_envs}\n",
        "algo.num_envs=3",
        "algo.num_envs=1e2",
        "env.kwargs.physics.g=9.8",
        "algo.hidden_sizes=[32]",
        "algo.actor_obs_groups=robot.qpos",
        "training.run_dir=runs/lr=3",
    )
    assert config.training.replay_ingress_slot_rows == config.algo.num_envs == 100
    assert config.env.kwargs == {"physics": {"g": 9.8}}
    assert (config.algo.hidden_sizes, config.algo.actor_obs_groups) == ((32,), ("robot.qpos",))
    assert config.training.run_dir == "runs/lr=3"


@pytest.mark.parametrize(
    "override",
    [
        "algo.gama=1",
        "algo.gamma=2",
        "algo.gamma",
        "gamma=0.9",
        "env.kwargs" + ".gamma" * 3000 + "=1",
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_override_is_named_as_one(override):
    with pytest.raises(ConfigError, match=r"pendulum \(override\): .*gamma"):
        load_config("pendulum", [override])


@pytest.mark.parametrize(
    ("text", "path"),
    [("runs/a #1", "runs/a #1"), ("007", "007"), ("'a'", "a"), ("None", None), ("null", None)],
)
def test_a_run_dir_on_the_command_line_is_taken_as_typed(text, path):
    assert load_config("pendulum", [f"training.run_dir={text}"]).training.run_dir == path


def test_paths_and_numpy_numbers_from_a_script_are_accepted(tmp_path):
    algo = {"learning_rate": np.float64(0.5), "hidden_sizes": (np.int64(3), 4)}
    config = load_config({"env": {"id": "a"}, "algo": algo, "training": {"run_dir": tmp_path}})
    assert (config.algo.learning_rate, config.algo.hidden_sizes) == (0.5, (3, 4))
    assert config.training.run_dir == str(tmp_path)


def test_objects_load_like_files(load):
    expected = load("env:\n  id: Pendulum-v1\nalgo:\n")
    tree, typed = {"env": {"id": "Pendulum-v1"}}, Config(env=EnvConfig(id="Pendulum-v1"))
    for source in (tree, OmegaConf.create(tree), typed, OmegaConf.structured(typed)):
        assert load_config(source) == expected


def test_presets_load_and_an_unknown_one_lists_them():
    assert {"pendulum", "halfcheetah"} <= set(preset_names())
    assert all(load_config(name).algo.name != "auto" for name in preset_names())
    with pytest.raises(ConfigError, match=r"pendulm: no such file or preset.*pendulum"):
        load_config("pendulm")


@pytest.mark.parametrize(
    "module",
    [
        "configs.loader",
        "collectors.collector",
        "runtime.child",
        "storage.run_config",
        "cli.launch_runtime",
    ],
)
def test_what_a_collector_imports_loads_no_torch(module):
    code = f"import sys, slipring.{module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("key", ["algo.use_sde", "env.monitor", "training.callbacks"])
def test_an_unknown_key_gets_a_hint_only_when_one_is_near(key):
    with pytest.raises(ConfigError, match=rf"{key}: unknown key; docs/config.md lists them all$"):
        load_config("pendulum", [f"{key}=1"])
