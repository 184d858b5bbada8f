import json
import os
import shutil
import signal
import threading
import zlib

import pytest
import torch

from slipring import ConfigError, launch, load_policy, load_replay
from slipring.cli.launch_runtime import main
from slipring.storage import checkpoints
from tests.counting import check_rows
from tests.parts import Parts, exhaust
from tests.runs import Launcher, assert_steps_add_up, config, slow, wait_for


def grow(run_dir, *totals, **keys):
    """One launch and so one checkpoint for each total."""
    trees = (config(run_dir, mode="serial", total_steps=total, **keys) for total in totals)
    return [launch(tree, resume=True) for tree in trees][-1]


def held_rows(learner):
    return learner.updater.read(learner.updater.replay.first, learner.updater.replay.written)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("capacity", [70, 1000])
def test_the_next_update_after_a_resume_equals_the_uninterrupted_one(
    run_dir, capacity, prioritized
):
    keys = {"normalize_observations": True, "replay_capacity": capacity, "prioritized": prioritized}
    parts = Parts(run_dir, checkpoint_interval_s=1e-6, **keys)
    first = parts.trainer()
    exhaust(first, parts.server(), *parts.collectors())
    parts.channels.phase.array()[:] = 2
    wait_for(lambda: exhaust(first) or first.finished)
    learners = first._learner, Parts(run_dir, **keys).trainer()._learner
    for learner in learners:
        learner.updater.add(held_rows(learner)[:1])
        learner.updater.update(0)
    torch.testing.assert_close(
        *(learner.updater.snapshot() for learner in learners), atol=0, rtol=0
    )
    assert torch.equal(*map(held_rows, learners))
    assert (
        learners[0].progress == learners[1].progress and learners[1].updater.replay.written == 201
    )


@pytest.mark.parametrize("number", [slow(signal.SIGTERM), signal.SIGKILL])
def test_the_same_command_continues_with_one_unbroken_curve(run_dir, number):
    keys = {"total_steps": 4000, "checkpoint_interval_s": 1.5, "n_step": 2}
    tree = config(run_dir, kwargs={"step_s": 0.001}, **keys)
    with Launcher(tree, "--resume") as run:
        run.health(lambda health: health["updates"] and checkpoints.folders(run_dir))
        run.process.send_signal(number)
        run.process.wait()
    with Launcher(tree, "--resume") as run:
        summary = run.finish()
    assert summary["updates"] == 990 and (number == signal.SIGKILL or summary["rows_lost"] == 0)
    batch = load_replay(run_dir)
    assert len(check_rows(batch, n_step=2)) == 8 and len(batch) == summary["rows_ingested"]
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    for name in ("env_steps", "wall_seconds"):
        assert [line[name] for line in lines] == sorted(line[name] for line in lines)


def test_training_goes_on_during_a_save_but_spares_the_rows_that_it_needs(run_dir):
    parts = Parts(run_dir, replay_capacity=70, checkpoint_interval_s=1e9)
    trainer, others = parts.trainer(), [parts.server(), *parts.collectors()]
    replay, slow_disk = trainer._learner.updater.replay, threading.Event()
    while not len(replay):
        exhaust(*others)
        trainer.step()
    held = held_rows(trainer._learner)
    trainer._saver._thread.submit(slow_disk.wait)
    saving = trainer._saver.save()
    exhaust(trainer, *others)
    written = replay.written
    slow_disk.set()
    saving.result()
    exhaust(trainer, *others)
    assert (len(held), written, replay.written) == (16, 68, 200)
    saved = next(checkpoints.readable(run_dir))
    assert torch.equal(torch.cat(list(saved.rows(saved.intact(*saved.segments)))), held)


def test_a_save_writes_only_new_rows_and_old_checkpoints_go(run_dir):
    grow(run_dir, *range(100, 900, 100), replay_capacity=150)
    kept = [int(folder.name) for folder in checkpoints.folders(run_dir)]
    assert kept[:3] == [8, 7, 6] and len(kept) <= 4
    sizes = [path.stat().st_size for path in sorted(run_dir.glob("checkpoints/replay/*"))]
    assert sizes == [100 * next(checkpoints.readable(run_dir)).schema.nbytes] * 4
    assert len(load_replay(run_dir)) == 150


def test_the_best_checkpoint_outlives_later_ones(run_dir, monkeypatch):
    def train(total, reward):
        monkeypatch.setattr("tests.counting.reward", lambda *_: reward)
        grow(run_dir, total)
        return load_policy(run_dir)({"x": torch.ones(1, 1)})

    actions = [train(100 * (1 + i), reward) for i, reward in enumerate([1, 9, 0, 0, 0, 0])]
    assert [int(folder.name) for folder in checkpoints.folders(run_dir)] == [6, 5, 4, 2]
    assert torch.equal(load_policy(run_dir, "best")({"x": torch.ones(1, 1)}), actions[1])
    assert not torch.equal(actions[1], actions[-1])


@pytest.mark.parametrize("name", ["manifest.json", "manifest.copy", "manifest.crc32"])
def test_one_damaged_file_of_a_manifest_costs_nothing(run_dir, name):
    grow(run_dir, 100, 200)
    flip(run_dir / "checkpoints/000002" / name)
    assert grow(run_dir, 300)["rows_lost"] == 0 and len(load_replay(run_dir)) == 300


def test_damaged_weights_cost_only_their_updates(run_dir, capfd):
    grow(run_dir, 100, 200)
    flip(run_dir / "checkpoints/000002/state.safetensors")
    summary = grow(run_dir, 300)
    assert "Resuming from checkpoint 000001" in capfd.readouterr().err
    assert (summary["rows_lost"], summary["env_steps"], summary["updates"]) == (0, 300, 65)
    assert next(checkpoints.readable(run_dir)).state()["step"] == 65


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damaged_rows_cost_only_themselves_and_never_the_newest_weights(
    run_dir, capfd, monkeypatch, damage
):
    # The first checkpoint is the best, and the only one that outlives the damage whole.
    with monkeypatch.context() as early:
        early.setattr("tests.counting.reward", lambda *_: 9.0)
        grow(run_dir, 100)
    grow(run_dir, 500, 600, 700, 800)
    before, weights = load_replay(run_dir), next(checkpoints.readable(run_dir)).state()
    path = run_dir / "checkpoints/replay/000002.rows"
    if damage == "flip":
        flip(path)
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:-1])
    else:
        path.unlink()
    with pytest.warns(UserWarning, match="are damaged or missing"):
        kept = load_replay(run_dir)
    lost = 800 - len(kept)
    assert lost == 400 if damage == "delete" else 0 < lost < 50
    summary = grow(run_dir, 840, learning_rate=1e-30)
    assert f"{lost} of the 800 rows" in capfd.readouterr().err
    assert_steps_add_up(summary)
    assert (summary["rows_lost"], summary["updates"]) == (lost, 200)
    after = next(checkpoints.readable(run_dir)).state()
    assert after["actor.0.weight"].equal(weights["actor.0.weight"])
    assert load_replay(run_dir).action[:-40].equal(kept.action)
    assert kept.action[-300:].equal(before.action[-300:])


def test_a_run_goes_on_in_its_renamed_folder(run_dir, tmp_path):
    with Launcher(config(run_dir, total_steps=10**9, checkpoint_interval_s=0.5)) as run:
        run.health()
        run.run_dir = run_dir.rename(tmp_path / "renamed")
        with pytest.raises(ConfigError, match="another run is using"):
            grow(run.run_dir, 100)
        os.kill(run.health()["by_name"]["learner"]["pid"], signal.SIGKILL)
        since = run.health(lambda health: health["restarts"])
        run.health(lambda health: health["updates"] > since["updates"] + 50)
        run.process.terminate()
        summary = run.finish(143)
    assert not run_dir.exists() and summary["run_dir"] == str(run.run_dir)
    assert len(load_replay(run.run_dir)) == summary["rows_ingested"]


def test_a_disk_that_is_too_small_is_refused_and_a_dry_run_shows_why(tmp_path, monkeypatch, capfd):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**22))
    words = ["--config", "pendulum", f"training.run_dir={tmp_path}/run", "training.total_steps=1e6"]
    assert main(words) == main([*words, "--dry-run"]) == 2
    out, err = capfd.readouterr()
    assert "Disk budget" in out and "the saved replay" in out and not any(tmp_path.iterdir())
    assert err.count("on disk, which has 4.0 MiB free") == 2


def test_a_run_with_no_intact_checkpoint_is_not_started_afresh(run_dir):
    grow(run_dir, 100)
    flip(run_dir / "checkpoints/000001/state.safetensors")
    with Launcher(config(run_dir), "--resume") as run:
        assert run.finish(1)["restarts"] == 0
    assert "no intact checkpoint" in run.console and len(checkpoints.folders(run_dir)) == 1


def test_a_kill_in_mid_save_leaves_the_previous_checkpoint(run_dir, tmp_path):
    task = ("tasks:Faulty", {"faults": ["die in mid-save"], "claims": str(tmp_path), "at": 30})
    launch(config(run_dir, *task, mode="serial", total_steps=100))
    tree = config(run_dir, *task, mode="serial", total_steps=300)
    with Launcher(tree, "--resume") as run:
        assert run.process.wait() == -signal.SIGKILL
    assert (run_dir / "checkpoints/draft/manifest.json").exists()
    assert len(load_replay(run_dir)) == 100
    with Launcher(tree, "--resume") as run:
        assert run.finish()["rows_ingested"] == len(load_replay(run_dir)) == 300
    assert "Resuming from checkpoint 000001" in run.console and "unfinished" in run.console


def test_a_full_disk_costs_one_save_and_the_run_says_so(run_dir):
    grow(run_dir, 100)
    (run_dir / "checkpoints/replay/000002.rows").symlink_to("/dev/full")
    with Launcher(config(run_dir, total_steps=10**9, checkpoint_interval_s=1), "--resume") as run:
        wait_for(lambda: len(checkpoints.folders(run_dir)) > 1)
        run.process.terminate()
        summary = run.finish(143)
    assert "No space left on device" in run.console and "the one before it stands" in run.console
    assert len(load_replay(run_dir)) == summary["env_steps"]


def test_a_failed_last_save_fails_the_run(run_dir):
    grow(run_dir, 100)
    (run_dir / "checkpoints/draft").touch()
    with Launcher(config(run_dir), "--resume") as run:
        assert run.finish(1)["rows_lost"] == 100
    assert "last checkpoint could not be saved" in run.console and len(load_replay(run_dir)) == 100


def test_without_resume_a_run_is_never_overwritten(run_dir):
    grow(run_dir, 100)
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match="already holds a run; continue it with --resume"):
        launch(config(run_dir))
    with pytest.raises(ConfigError, match=r"hidden_sizes: is \[9\], but .* \[8\]"):
        grow(run_dir, 200, hidden_sizes=[9])
    with pytest.raises(ConfigError, match=r"algo.gamma: is 0.5.*; algo.n_step is 2"):
        grow(run_dir, 200, n_step=2, gamma=0.5)
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    assert grow(run_dir, 200, learning_rate=0.1, batch_size=4, num_collectors=2)["updates"] == 40


def test_an_environment_whose_shapes_changed_is_refused(run_dir, monkeypatch):
    from tests.tasks import SPACES

    grow(run_dir, 100)
    monkeypatch.setattr("tests.counting.Counting.action_space", SPACES["double"])
    with pytest.raises(ConfigError, match="env: its bounds have changed"):
        grow(run_dir, 200)


def test_resuming_a_finished_run_adds_nothing(run_dir):
    summary = grow(run_dir, 100, 100)
    assert (summary["env_steps"], len(checkpoints.folders(run_dir))) == (100, 1)


def test_a_newer_format_is_refused_and_not_taken_for_damage(run_dir):
    grow(run_dir, 100, 200)
    folder = checkpoints.folders(run_dir)[0]
    text = json.dumps({"format_version": checkpoints.FORMAT_VERSION + 1}).encode()
    (folder / "manifest.json").write_bytes(text)
    (folder / "manifest.crc32").write_text(str(zlib.crc32(text)))
    with pytest.raises(checkpoints.CheckpointError, match="upgrade it"):
        load_policy(run_dir)
    with pytest.raises(ConfigError, match="upgrade it"):
        grow(run_dir, 300)


def test_a_checkpoint_from_another_kind_of_device_loads(run_dir):
    updater = Parts(run_dir).trainer()._learner.updater
    snapshot = {name: tensor + 1 for name, tensor in updater.state.items()}
    updater.restore(snapshot | {"rng.cuda": torch.zeros(16, dtype=torch.uint8)})
    torch.testing.assert_close(updater.state, snapshot)
