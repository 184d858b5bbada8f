"""How steps a second scale from one node to two, and what a remote row costs.

Run it with `make cluster-bench`, which gives it a network of its own.
"""

import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.report import parser, report
from tests.cluster.network import ADDRESS, cluster
from tests.runs import Launcher

SECONDS = 6


def processor_seconds(launcher):
    """Of the relay; and of Ray's own processes and actors, on the head and on the nodes."""
    spent = {
        "relay": psutil.Process(launcher.health()["by_name"]["relay"]["pid"]).cpu_times(),
        "head": [],
        "nodes": [],
    }
    home = Path("/proc/self/ns/net").readlink()
    for process in psutil.process_iter(["name"]):
        if process.info["name"].startswith(("ray::Node", "raylet", "gcs_server")):
            place = "head" if Path(f"/proc/{process.pid}/ns/net").readlink() == home else "nodes"
            spent[place] += process.cpu_times()[:2]
    return sum(spent["relay"][:2]) + sum(spent["head"]), sum(spent["nodes"])


def measure(network, nodes, envs, step_s):
    with tempfile.TemporaryDirectory() as folder:
        tree = {
            "env": {"factory": "benchmarks.tasks:Drift", "kwargs": {"step_s": step_s}},
            "algo": {
                "name": "sac",
                "num_envs": nodes * envs,
                "updates_per_step": 1,
                "batch_size": 8,
                "learning_starts": 0,
            },
            "training": {"run_dir": f"{folder}/run", "total_steps": 10**9, "compile": False},
            "cluster": {"address": ADDRESS, "num_nodes": nodes},
        }
        with Launcher(tree, env=network.env) as run:

            def mark():
                now = time.time()
                health = run.health(lambda health: health["time"] > now)
                return (
                    health["time"],
                    health["env_steps"],
                    *network.bytes_moved(),
                    *processor_seconds(run),
                )

            run.health(
                lambda h: sum(p.get("steps_per_second", 0) > 0 for p in h["processes"]) == nodes
            )
            before = mark()
            time.sleep(SECONDS)
            seconds, rows, *costs = (b - a for a, b in zip(before, mark(), strict=True))
            run.process.terminate()
            run.finish(143)
    names = ("bytes a row, in", "bytes a row, out", "head, us a row", "node, us a row")
    scaled = (cost * scale / rows for cost, scale in zip(costs, (1, 1, 1e6, 1e6), strict=True))
    return {
        "nodes": nodes,
        "envs a node": envs,
        "sleep, ms": step_s * 1000,
        "steps/s": rows / seconds,
    } | dict(zip(names, scaled, strict=True))


def main():
    out = parser("cluster", __doc__).parse_args().out
    with cluster() as network:
        network.add_node()
        network.add_node()
        report(
            [measure(network, *case) for case in ((1, 8, 0.005), (2, 8, 0.005), (2, 1024, 0.0))],
            out,
        )


if __name__ == "__main__":
    main()
