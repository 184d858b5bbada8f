"""Failures and signals, with real processes."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from slipring import ConfigError, launch, load_replay
from slipring.runtime.restarts import RestartPolicy
from slipring.storage import checkpoints
from tests.counting import check_rows
from tests.runs import Launcher, config, is_alive, slow, wait_for

ENDLESS = {"total_steps": 10**9, "num_collectors": 2}


def interrupt(run):
    run.process.send_signal(signal.SIGINT)
    return run.finish(130)


def running_again(name, restarts):
    def condition(health):
        entry = health["by_name"][name]
        return (entry["restarts"], entry["state"]) == (restarts, "running")

    return condition


def test_a_hung_collector_and_one_killed_in_mid_write_are_named_and_replaced(run_dir, tmp_path):
    kwargs = {"faults": ["hang", "die in mid-write"], "claims": str(tmp_path), "at": 30}
    keys = {"n_step": 2, "hang_timeout_s": 3, **ENDLESS}
    with Launcher(config(run_dir, "tasks:Faulty", kwargs, **keys)) as run:
        for name in ("collector-0", "collector-1"):
            health = run.health(running_again(name, 1))
        run.health(lambda later: later["updates"] > health["updates"] + 50)
        summary = interrupt(run)
    assert "hung for" in run.console and "was killed by" in run.console
    assert any("tasks.py" in log.read_text() for log in run_dir.glob("logs/collector-*.log"))
    assert summary["restarts"] == 2 and 0 < summary["rows_lost"] <= 2 * (4 + 2 + 2)
    # A replacement's environments have new seeds, so they count as four more.
    batch = load_replay(run_dir)
    assert len(check_rows(batch, n_step=2)) == 8
    first = batch.action[(batch.state["id"][:, 1:] == 0).all(1)]
    assert len(first.unique(dim=0)) == 8 and len(batch) == summary["rows_ingested"]


@pytest.mark.parametrize("number", [slow(signal.SIGKILL), signal.SIGSTOP])
def test_the_server_is_replaced_at_no_cost(run_dir, number):
    with Launcher(config(run_dir, **ENDLESS)) as run:
        os.kill(run.health()["by_name"]["inference"]["pid"], number)
        health = run.health(running_again("inference", 1))
        run.health(lambda later: later["updates"] > health["updates"] + 50)
        summary = interrupt(run)
    assert (summary["restarts"], summary["rows_lost"]) == (1, 0)
    assert "Restarting inference" in run.console and len(check_rows(load_replay(run_dir))) == 4


@pytest.mark.parametrize("host", ["process", "thread"])
def test_a_dead_learner_restarts_from_its_checkpoint_while_collectors_stay(run_dir, host):
    keys = {"checkpoint_interval_s": 1, "inference_host": host}
    with Launcher(config(run_dir, **ENDLESS, **keys)) as run:
        run.health()
        saved = wait_for(lambda: next(checkpoints.readable(run_dir), None)).progress
        before = run.health(lambda health: health["updates"] > saved.updates)
        os.kill(before["by_name"]["learner"]["pid"], signal.SIGKILL)
        run.health(running_again("learner", 1))
        run.health(lambda health: health["updates"] > before["updates"] + 500)
        summary = interrupt(run)
    batch = load_replay(run_dir)
    assert len(check_rows(batch, gaps=True)) == 4 and len(batch) == summary["rows_ingested"]
    assert summary["restarts"] == 1 and summary["rows_lost"] <= summary["env_steps"] - saved.steps
    assert 0 <= (len(batch) - 40) / 4 - summary["updates"] <= 9


def test_a_server_that_hangs_as_a_thread_is_replaced(run_dir, tmp_path):
    tree = config(run_dir, name="tests.faulty_algorithms:HangsOnce", inference_host="thread")
    tree["algo"]["kwargs"] = {"claim": str(tmp_path / "hung")}
    tree["training"] |= {"total_steps": 400, "hang_timeout_s": 3}
    with Launcher(tree) as run:
        summary = run.finish()
    assert "learner has a thread, inference, that hung for" in run.console
    assert "faulty_algorithms.py" in (run_dir / "logs/learner.log").read_text()
    assert (summary["status"], summary["restarts"], summary["updates"]) == ("completed", 1, 90)


def test_a_server_thread_that_waits_for_a_slow_learner_to_start_is_not_hung(run_dir):
    keys = {"inference_host": "thread", "hang_timeout_s": 1.5}
    summary = launch(config(run_dir, name="tests.faulty_algorithms:SlowToStart", **keys))
    assert (summary["restarts"], summary["updates"]) == (0, 40)


@pytest.mark.slow
def test_a_slow_build_and_back_pressure_are_not_hangs(run_dir):
    keys = {"hang_timeout_s": 2, "num_envs": 1, "updates_per_step": 500, "total_steps": 52}
    summary = launch(config(run_dir, "tasks:Faulty", {"build_s": 6}, **keys))
    assert (summary["restarts"], summary["updates"]) == (0, 6000)


def test_patience_has_no_limit_at_start_up_and_grows_for_slow_steps():
    policy = RestartPolicy(max_restarts=2, hang_timeout_s="auto")
    for state in ("starting", "compiling", "saving", "first step"):
        assert policy.patience("collector", state, 0.0, 0.0) > 180
    assert policy.patience("collector", "running", 0.01, 0.0) == 300
    assert policy.patience("collector", "running", 200.0, 0.0) == 1000
    policy.hung(0.0)
    assert [policy.patience("collector", "running", 0.0, now) for now in (1, 1000)] == [600, 300]


def test_restarts_back_off_and_the_budget_comes_back_with_time():
    policy = RestartPolicy(max_restarts=2, hang_timeout_s="auto")
    delays = [policy.failed(f"at {now}", now) for now in (0, 1, 1000, 1001, 1002)]
    assert (delays, policy.first_cause) == ([0.05, 0.1, 0.05, 0.1, None], "at 1000")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("quit", "SystemExit: the gearbox jammed \\x1b[2J"), slow("exit", "exited with code 0")],
)
def test_a_crash_loop_ends_the_run_with_its_first_cause_and_keeps_the_data(run_dir, fault, words):
    tree = config(run_dir, "tasks:Faulty", {"faults": [fault]}, total_steps=10**9, max_restarts=2)
    with Launcher(tree) as run:
        summary = run.finish(1)
    assert words in run.console.split("At first")[1] and "\x1b" not in run.console
    assert (summary["status"], summary["restarts"]) == ("failed", 2)
    assert len(load_replay(run_dir)) == summary["rows_ingested"] == 3 * 19 * 4


def test_a_diverging_learner_stops_the_run_and_leaves_the_last_good_checkpoint(run_dir):
    launch(config(run_dir, mode="serial"))
    tree = config(run_dir, learning_rate=1e30, **ENDLESS)
    with Launcher(tree, "--resume") as run:
        summary = run.finish(1)
    assert "diverged" in run.console and (summary["restarts"], summary["updates"]) == (0, 40)
    assert len(checkpoints.folders(run_dir)) == 1 and len(load_replay(run_dir)) == 200


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGINT, "group"),
        slow(signal.SIGTERM, "launcher"),
        (signal.SIGTERM, "everyone"),
        (signal.SIGKILL, "launcher"),
    ],
)
def test_no_process_or_memory_outlives_the_launcher(run_dir, tmp_path, number, target):
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    # Environments with processes of their own, except where the signal would end those too.
    task = ("counting:vector", {"mode": "NEXT_STEP", "processes": target != "everyone"})
    with Launcher(config(run_dir, *task, **ENDLESS), env=env) as run:
        health, family = run.health(), run.descendants()
        assert not any(process.net_connections("inet") for process in family)
        # By inode, since other tests use /dev/shm meanwhile. LLVM's OpenMP, which conda's torch
        # uses, leaves a note there of each process that is killed.
        maps = "".join(Path(f"/proc/{p.pid}/maps").read_text() for p in (run.process, *family))
        shared = {int(inode) for inode in re.findall(r"(\d+) +/dev/shm/(?!__KMP_)", maps)}
        if number == signal.SIGKILL:
            os.kill(health["by_name"]["collector-0"]["pid"], signal.SIGSTOP)
        (os.killpg if target == "group" else os.kill)(run.process.pid, number)
        for process in family if target == "everyone" else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        wait_for(lambda: not any(map(is_alive, family)), seconds=10)
        if number != signal.SIGKILL:
            summary = run.finish(128 + number)
            assert (summary["status"], summary["rows_lost"]) == ("interrupted", 0)
            assert len(load_replay(run_dir)) == summary["env_steps"]
            assert "Traceback" not in run.console
    assert shared.isdisjoint(entry.inode() for entry in os.scandir("/dev/shm"))
    assert not list((tmp_path / "tmp").glob("slipring*"))


def test_an_interrupt_during_start_up_ends_the_run_at_once(run_dir):
    with Launcher(config(run_dir, "tasks:Faulty", {"build_s": 3600})) as run:
        wait_for(lambda: len(run.descendants()) >= 5)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.finish(130, seconds=20)["env_steps"] == 0
    assert "Traceback" not in run.console


def test_a_second_ctrl_c_ends_a_run_that_cannot_drain(run_dir, tmp_path):
    kwargs = {"faults": ["hang"], "claims": str(tmp_path)}
    with Launcher(config(run_dir, "tasks:Faulty", kwargs, mode="serial")) as run:
        wait_for((tmp_path / "fault-0").exists)
        run.process.send_signal(signal.SIGINT)
        time.sleep(1.5)
        assert run.process.poll() is None
        assert interrupt(run)["rows_lost"] == 19 * 4


def test_ctrl_z_pauses_every_process_and_none_is_taken_for_hung(run_dir):
    with Launcher(config(run_dir, **ENDLESS)) as run:
        before = run.health()
        run.process.send_signal(signal.SIGTSTP)
        everyone = [psutil.Process(entry["pid"]) for entry in before["processes"]]
        wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in everyone))
        time.sleep(4)
        run.process.send_signal(signal.SIGCONT)
        run.health(lambda health: health["updates"] > before["updates"] + 500)
        assert interrupt(run)["restarts"] == 0


@pytest.mark.slow
def test_few_descriptors_and_a_small_dev_shm_are_enough(run_dir):
    script = "mount -t tmpfs -o size=64m none /dev/shm"
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*prefix, script]).returncode:
        pytest.skip("no mount namespace can be made here")
    keys = {"num_envs": 8, "replay_ingress_slot_rows": 50_000, **ENDLESS, "num_collectors": 8}
    prefix += [f'{script} && ulimit -n 256 && exec "$@"', "sh"]
    with Launcher(config(run_dir, **keys), prefix=prefix) as run:
        launcher = psutil.Process(run.process.pid)

        def descriptors():
            # The least of a few looks, since reports open files for a moment.
            family = [launcher, *run.descendants()]
            return min(time.sleep(0.05) or sum(p.num_fds() for p in family) for _ in range(5))

        for index in range(8):
            health = run.health(running_again(f"collector-{index}", 0))
        before = descriptors()
        for name in ("collector-0", "collector-5", "inference"):
            os.kill(health["by_name"][name]["pid"], signal.SIGKILL)
            run.health(running_again(name, 1))
        assert descriptors() == before
        budget = {
            entry["name"]: entry["nbytes"] for entry in run.read("run_config.json")["memory_budget"]
        }
        assert budget["the ingress"] > 64 * 2**20 and interrupt(run)["restarts"] == 3


@pytest.mark.slow
def test_thread_pools_fit_the_allowed_cores(run_dir):
    core = min(os.sched_getaffinity(0))
    tree = config(
        run_dir, total_steps=10**9, num_collectors="auto", hidden_sizes=[1024, 1024], batch_size=16
    )
    with Launcher(tree, prefix=["taskset", "-c", str(core)]) as run:
        workers = run.health()["by_name"]
        assert psutil.Process(workers["collector-0"]["pid"]).environ()["OMP_NUM_THREADS"] == "1"
        assert workers["learner"]["threads"] == 1
        assert run.read("run_config.json")["resolved"]["learner_threads"] == 1


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("mode", ["deterministic", slow("serial")])
def test_on_two_cores_each_update_thread_has_its_own_but_not_in_the_users_process(run_dir, mode):
    cores = sorted(os.sched_getaffinity(0))[:2]
    keys = {"hidden_sizes": [256, 256], "batch_size": 256, "updates_per_step": 4, "mode": mode}
    tree = config(run_dir, total_steps=10**9, **keys)
    with Launcher(tree, prefix=["taskset", "-c", ",".join(map(str, cores))]) as run:
        learner = run.health()["by_name"]["learner"]
        allowed = [os.sched_getaffinity(t.id) for t in psutil.Process(learner["pid"]).threads()]
    seats = sorted(min(own) for own in allowed if len(own) == 1)
    assert learner["threads"] == 2 and seats == ([] if mode == "serial" else cores)


def test_the_command_forks_only_its_torch_workers_and_an_unused_spare_dies_with_it(run_dir):
    with Launcher(config(run_dir, **ENDLESS, inference_host="thread")) as run:
        workers, family = run.health()["by_name"], run.descendants()
        command = psutil.Process(run.process.pid).cmdline()
        forks = {process.pid for process in family if process.cmdline() == command}
        assert len(forks) == 2 and workers["learner"]["pid"] in forks
        assert workers["collector-0"]["pid"] not in forks
    wait_for(lambda: not any(map(is_alive, family)), 20)


def test_a_replay_larger_than_memory_is_refused_with_the_sizes(run_dir):
    with pytest.raises(ConfigError, match=r"algo.replay_capacity: .*needs 78,2.* GiB.* has .* GiB"):
        launch(config(run_dir, replay_capacity=10**12 * 84 // 88))
    assert not run_dir.exists()


def test_two_runs_share_a_machine_but_not_a_folder(tmp_path):
    with Launcher(config(tmp_path / "a", **ENDLESS)) as first:
        first.health()
        with pytest.raises(ConfigError, match="another run is using"):
            launch(config(tmp_path / "a", **ENDLESS), resume=True)
        assert launch(config(tmp_path / "b", seed=1))["env_steps"] == 200
        assert interrupt(first)["rows_lost"] == 0
    seeds = [set(check_rows(load_replay(tmp_path / name))) for name in "ab"]
    assert len(seeds[0] | seeds[1]) == 8


def test_launching_from_python_leaves_no_descriptor_mapping_or_handler(tmp_path):
    def traces():
        process = psutil.Process()
        maps = [m.path for m in process.memory_maps(grouped=False) if "memfd:slipring" in m.path]
        return process.num_fds(), len(maps), signal.getsignal(signal.SIGINT), dict(os.environ)

    launch(config(tmp_path / "first"))
    before = traces()
    launch(config(tmp_path / "second"))
    assert all(a <= b for a, b in zip(traces()[:2], before[:2], strict=True))
    assert traces()[2:] == before[2:]


def test_slow_resets_are_named_and_waited_for_while_the_others_go_on(run_dir, tmp_path):
    kwargs = {"faults": ["slow reset"], "claims": str(tmp_path)}
    with Launcher(config(run_dir, "tasks:Faulty", kwargs, **ENDLESS)) as run:
        first = run.health(lambda h: any(p["state"] == "silent" for p in h["processes"]))
        run.health(lambda later: later["updates"] > first["updates"] + 100)
        (tmp_path / "go on").touch()
        run.health(lambda health: all(p["state"] == "running" for p in health["processes"]))
        summary = interrupt(run)
    assert "has been silent for" in run.console
    assert (summary["restarts"], summary["rows_lost"]) == (0, 0)
    assert len(check_rows(load_replay(run_dir))) == 4


@pytest.mark.parametrize(
    ("mode", "number"),
    [slow("async", signal.SIGTERM), ("async", signal.SIGKILL), ("serial", signal.SIGTERM)],
)
def test_an_environments_detached_helper_ends_with_its_collector(run_dir, tmp_path, mode, number):
    def helpers():
        found = [
            psutil.Process(int(p.name)) for p in folder.iterdir() if psutil.pid_exists(int(p.name))
        ]
        return [process for process in found if is_alive(process)]

    (folder := tmp_path / "helpers").mkdir()
    keys = {"total_steps": 10**9, "num_envs": 1, "mode": mode}
    with Launcher(config(run_dir, "tasks:Detaching", {"folder": str(folder)}, **keys)) as run:
        health, before = run.health(), helpers()
        # That of the launcher's look at the spaces, and the collector's.
        assert len(before) == 2
        if mode == "async":
            os.kill(health["by_name"]["collector-0"]["pid"], signal.SIGKILL)
            run.health(running_again("collector-0", 1))
            assert sum(map(is_alive, before)) == 1
        run.process.send_signal(number)
        wait_for(lambda: not helpers(), seconds=30)


def test_too_low_a_limit_on_open_files_is_raised_or_named(tmp_path):
    keys = {"num_envs": 12, "num_collectors": 12}
    soft = ["sh", "-c", 'ulimit -Sn 48 && exec "$@"', "sh"]
    with Launcher(config(tmp_path / "soft", **keys), prefix=soft) as run:
        assert run.finish()["restarts"] == 0
    hard = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
    with Launcher(config(tmp_path / "hard", num_envs=64, num_collectors=64), prefix=hard) as run:
        assert run.process.wait() == 2 and "raise `ulimit -n`" in run.console
