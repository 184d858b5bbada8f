import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from slipring import launch, load_policy, load_replay
from slipring.cli.main import main
from slipring.health import files
from slipring.storage import checkpoints
from tests.runs import Launcher, config, wait_for


@pytest.fixture
def command(capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*words, code=0):
        capfd.readouterr()
        found, (out, err) = main([*map(str, words)]), capfd.readouterr()
        assert found == code, out + err
        return json.loads(out) if "--json" in words else out + err

    return run


def exported(command, run_dir, *options):
    """The file as a function, and its inputs' names."""
    command("export", run_dir, "--out", path := run_dir / "out" / "policy.onnx", *options)
    session = onnxruntime.InferenceSession(path)
    names = [
        entry["name"] for entry in json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    ]
    assert names == [entry.name for entry in session.get_inputs()] and os.listdir(path.parent) == [
        path.name
    ]
    assert b"/slipring/" not in path.read_bytes()
    return (
        lambda *values: session.run(None, dict(zip(names, map(np.asarray, values), strict=True)))[0]
    ), names


def test_onnx_the_loaded_policy_and_evaluation_agree_on_observations_near_1000(run_dir, command):
    task = ("tasks:Echo", {"observations": "far", "actions": "offset", "limit": 1})
    launch(config(run_dir, *task, mode="serial", normalize_observations=True))
    run, names = exported(command, run_dir)
    score = command("eval", run_dir, "--episodes", 1, "--json")
    from slipring.envs.seeds import Seeds
    from tests.tasks import Echo

    first = Echo(**task[1]).reset(seed=Seeds.for_evaluation(0).for_env(0))[0]
    observations = np.vstack([first, load_replay(run_dir).state])
    actions = load_policy(run_dir)(observations)
    assert names == ["obs"] and actions.std() > 0.05
    np.testing.assert_allclose(run(observations), actions, atol=1e-4, rtol=0)
    # The reward is the action.
    assert score["returns"] == pytest.approx([actions[0, 0]], abs=1e-4)


def test_export_holds_masks_candidates_and_heads(run_dir, command):
    launch(config(run_dir, "tasks:Shop", mode="serial", heads=2, prior_scale=1))
    (run, names), batch = exported(command, run_dir), load_replay(run_dir)
    mask, goods = ~batch.curr_unavailable_actions_mask, batch.curr_available_actions
    actions = run(goods, mask, batch.state)
    assert (
        names == ["action_features", "action_mask", "obs"] and mask[range(200), actions - 10].all()
    )
    assert (
        actions
        == load_policy(run_dir)(batch.state, action_mask=mask, action_features=goods).numpy()
    ).all()


def test_export_holds_groups_images_discrete_values_and_your_own_network(run_dir, command):
    keys = {
        "network": "examples.own_network:Residual",
        "actor_obs_groups": ["pair", "camera"],
        "name": "td3",
    }
    launch(config(run_dir, "tasks:Echo", {"observations": "everything"}, mode="serial", **keys))
    (run, names), state = exported(command, run_dir), load_replay(run_dir).state
    assert names == ["camera", "pair_0", "pair_1"]
    found = run(state["camera"], state["pair", "0"], state["pair", "1"])
    np.testing.assert_allclose(found, load_policy(run_dir)(state), atol=1e-5)


def test_a_component_tasks_file_takes_its_context(run_dir, command):
    tree = config(run_dir, "walk:make", mode="serial", normalize_observations=True)
    launch(tree, ["env.components.near.origin=990"])
    (run, names), position = exported(command, run_dir), torch.tensor([[1001.0], [1007.0]])
    wanted = load_policy(run_dir)({"raw": position, "near": position - 990})
    assert names == ["point_position"]
    np.testing.assert_allclose(run(position), wanted, atol=1e-4)


def test_names_that_collide_and_a_file_that_disagrees_are_errors_and_write_nothing(
    run_dir, command, monkeypatch
):
    launch(config(run_dir, "walk:make", {"collide": True}, mode="serial"))
    assert "would both be named point_position" in command("export", run_dir, code=1)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: [np.zeros((1, 1))])
    assert "differ from the policy's" in command("export", run_dir, "--raw", code=1)
    assert not list(run_dir.glob("**/*.onnx"))


def test_short_and_long_episodes_count_alike(run_dir, command):
    launch(config(run_dir, "tasks:Uneven", mode="serial"))
    score = command("eval", run_dir, "--episodes", 34, "--json")
    assert sorted(score["lengths"]) == [1] * 17 + [100] * 17 and score["mean_return"] == 50.5


@pytest.mark.parametrize("mode", ["serial", "async"])
def test_the_evaluator_keeps_the_best_weights_and_scores_the_last(run_dir, command, mode):
    keys = {"eval_interval": 100, "eval_episodes": 4, "total_steps": 600, "learning_rate": 0.01}
    summary = launch(config(run_dir, "tasks:Echo", mode=mode, trace=True, **keys))
    (best,) = checkpoints.readable(run_dir, kind=checkpoints.BEST)
    latest, kept = (
        command("eval", run_dir, "--checkpoint", c, "--json") for c in ("latest", "best")
    )
    assert latest["mean_return"] == pytest.approx(summary["eval_return"], abs=1e-5)
    assert (
        kept["mean_return"] == pytest.approx(best.progress.mean_return)
        and kept["mean_return"] >= latest["mean_return"]
    )
    assert [m["eval_env_steps"] for m in files.read_metrics(run_dir) if "eval_return" in m][
        -1
    ] == 600

    events = json.loads((run_dir / "trace.json").read_text())["traceEvents"]
    named = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert named == {"learner", "inference", "collector-0", "evaluator"}
    assert len({event["pid"] for event in events}) == (1 if mode == "serial" else 4)
    assert sum(event["name"] == "update" for event in events) == summary["updates"]


def test_eval_films_an_episode_and_plot_draws_seeds_as_one_band(tmp_path, command):
    import imageio.v2 as imageio

    for seed, rate in ((0, 0.1), (1, 0.1), (0, 0.2)):
        tree = config(
            tmp_path / f"{seed}-{rate}",
            "tasks:Echo",
            mode="serial",
            seed=seed,
            learning_rate=rate + 0.0234567,
            total_steps=60,
        )
        launch(tree | {"env": {"factory": "slipring.envs.small_tasks:Catch"}})
    runs = sorted(tmp_path.iterdir())
    command("eval", runs[0], "--video", tmp_path / "film.mp4")
    assert [frame.shape for frame in imageio.mimread(tmp_path / "film.mp4")] == [(24, 24, 3)] * 11
    command("plot", *runs, "--out", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "0-0.1 and 1 more: learning_rate=0.123 (2 seeds)" in picture
    assert "0-0.2: learning_rate=0.223 " in picture
    assert "there are: " in command("plot", *runs, "--metric", "retrun", code=2)


def test_a_task_that_cannot_draw_is_named_and_leaves_no_video(run_dir, command):
    launch(config(run_dir, "tasks:Unseen", mode="serial"))
    said = command("eval", run_dir, "--video", film := run_dir / "film.mp4", code=2)
    assert "render() failed: OSError('no display')" in said and not film.exists()


def test_status_tells_running_stalled_dead_and_completed_apart(run_dir, command, monkeypatch):
    assert "not a run directory" in command("status", run_dir, code=2)
    with Launcher(config(run_dir, total_steps=10**9)) as run:
        run.health()
        assert command("status", run_dir, "--json")["status"] == "running"
        assert "collector-0" in command("status", run_dir)
        run.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(files, "SILENT_S", 0.5)
        wait_for(lambda: files.read_status(run_dir)["status"] == "stalled")
        assert "stalled" in command("status", run_dir, code=1)
    assert command("status", run_dir, "--json", code=1)["status"] == "dead"
    launch(config(run_dir, mode="serial"), resume=True)
    assert "completed" in command("status", run_dir)


@pytest.mark.parametrize(
    ("keys", "code", "words"),
    [
        ([], 0, "ok    episodes   10 ended"),
        (
            ["env.id=null", "env.factory=tests.tasks:Faulty", "env.kwargs.faults=[nan reward]"],
            1,
            "FAULT values     environment 0: reward is not finite",
        ),
        (
            ["env.id=null", "env.factory=tests.tasks:Faulty", "env.kwargs.faults=[raise]"],
            1,
            "gearbox jammed \\x1b[2J",
        ),
        (
            ["env.id=null", "env.factory=tests.counting:OnTensors", "env.kwargs.final_obs=false"],
            0,
            "no last observation",
        ),
        (["env.id=Pendulm-v1"], 2, "env.id: cannot build"),
    ],
)
def test_doctor_checks_the_machine_and_the_environment(command, keys, code, words):
    text = command("doctor", "--config", "pendulum", *keys, code=code)
    assert words in text and all(part in text for part in ("cores", "compiler", "precision", "GPU"))


def test_help_and_status_load_no_torch_and_training_loads_no_ray(run_dir):
    code = f"""
import contextlib, sys
from slipring.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
main(["status", "tests/storage/stored/version-1"])
assert "torch" not in sys.modules
import slipring
slipring.launch({config(run_dir, mode="serial")!r})
assert "ray" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "completed" in result.stdout, result.stderr
