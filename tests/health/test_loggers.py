import socket
import threading
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from slipring import launch
from slipring.health import loggers
from slipring.health.files import read_metrics
from slipring.health.prometheus import Prometheus
from tests.runs import config, wait_for


def test_tensorboard_and_offline_wandb_get_the_metrics_and_the_infos_scalars(
    run_dir, monkeypatch, capfd
):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": run_dir,
        "CACHE_DIR": run_dir,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setattr(loggers, "CLOSING_S", 120)
    tree = config(
        run_dir,
        "tasks:shops",
        {"mode": "SAME_STEP"},
        mode="serial",
        tensorboard=True,
        wandb_project="p",
    )
    launch(tree, ["env.log_info=cost"])
    last = read_metrics(run_dir)[-1]
    assert last["env/cost"] == pytest.approx(last["env/die"] / 8) and "env/note" not in last
    (path,) = run_dir.glob("tensorboard/*")
    scalars = {
        v.tag: (e.step, v.tensor.float_val[0])
        for e in EventFileLoader(str(path)).Load()
        for v in e.summary.value
    }
    assert scalars["env/die"] == (200, pytest.approx(last["env/die"])) and scalars[
        "totals/updates"
    ] == (
        200,
        40,
    )
    assert {"rollout/mean_return", "train/critic_loss", "speed/policy_lag"} < scalars.keys()
    (stored,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    assert b"env/die" in stored.read_bytes() and "failed" not in capfd.readouterr().err
    import wandb

    wandb.teardown()


def test_prometheus_listens_on_loopback_and_keeps_names_as_text():
    from slipring.configs import TrainingConfig

    logger, name = Prometheus(TrainingConfig().prometheus_host, 0), 'env/a"} 1\nb'
    process = {"name": "c", "role": "r", "node": "n", "waits": {"rows": 0.5}, "latency_p50_ms": 2}
    for updates in (9, 4):
        logger.write({name: 2.5, "bottleneck": "learner", "updates": updates}, [process])
    port = logger._server.server_port
    assert [c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port] == [
        "127.0.0.1"
    ]
    text = (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{port}/metrics")
        .read()
        .decode()
    )
    logger.close()
    found = [
        (family.type, s.name, s.labels.get("name"), s.value)
        for family in text_string_to_metric_families(text)
        for s in family.samples
    ]
    assert found == [
        ("gauge", "slipring_metric", name, 2.5),
        ("counter", "slipring_updates_total", None, 9),
        ("gauge", "slipring_process_wait_ratio", None, 0.5),
        ("gauge", "slipring_process_latency_p50_seconds", None, 0.002),
    ]


def test_a_stuck_sink_and_a_broken_one_do_not_hold_up_a_run(run_dir, monkeypatch, capfd):
    stuck = threading.Event()
    monkeypatch.setattr(loggers.TensorBoard, "write", lambda *_: stuck.wait())
    monkeypatch.setattr(loggers, "CLOSING_S", 3)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        keys = {"tensorboard": True, "prometheus_port": taken.getsockname()[1]}
        assert launch(config(run_dir, mode="serial", **keys))["status"] == "completed"
    stuck.set()
    assert capfd.readouterr().err.count("Prometheus failed") == 1


def test_a_slow_sink_has_a_bounded_backlog(monkeypatch):
    monkeypatch.setattr(loggers, "BACKLOG", 5)
    go, written = threading.Event(), []

    class Slow:
        def write(self, line, _):
            written.append(line)
            go.wait()

    feeds = loggers.LoggerThreads({"slow": Slow})
    feeds.write(0, [])
    wait_for(lambda: written)
    for line in range(1, 100):
        feeds.write(line, [])
    go.set()
    feeds.close()
    assert written == [0, 1, 2, 3, 4, 5]
