"""Which of a cluster's nodes a run will use."""

import importlib.util
import json
import os
import subprocess
import sys

from slipring.configs import ClusterConfig, ConfigError

_KEY = "cluster.address"
TIMEOUT_S = 60


def choose_nodes(cluster: ClusterConfig, num_envs: int) -> tuple[int, int]:
    """How many nodes, and how many CPUs of each."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(_KEY, "needs Slipring's [ray] extra")
    count, cpus = cluster.num_nodes, cluster.cpus_per_node
    if isinstance(count, int) and count > num_envs:
        raise ConfigError("cluster.num_nodes", f"{count} cannot share algo.num_envs={num_envs}")
    least = cpus if isinstance(cpus, int) else 1
    fit = sorted((n for n in _ask(str(cluster.address)) if n >= least), reverse=True)
    if not fit and not (isinstance(count, int) and isinstance(cpus, int)):
        raise ConfigError(_KEY, f"no node of the cluster has {least} or more CPUs")
    count = count if isinstance(count, int) else min(len(fit), num_envs)
    return count, cpus if isinstance(cpus, int) else min(fit[:count])


def _ask(address: str) -> list[int]:
    """Each live node's CPUs. From another process: Ray takes over its driver's signals."""
    try:
        command = [sys.executable, "-m", __name__, address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ConfigError(_KEY, f"no Ray cluster answered at {address} in {TIMEOUT_S} s") from None
    if result.returncode:
        last = result.stderr.strip().splitlines()[-1:]
        raise ConfigError(_KEY, f"cannot join the Ray cluster at {address}: {''.join(last)}")
    return json.loads(result.stdout.splitlines()[-1])


def join(address: str) -> None:
    """Connect to a running cluster. With an address, Ray never starts one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    ray.init(address=address, log_to_driver=False)


if __name__ == "__main__":
    import ray

    join(sys.argv[1])
    print(json.dumps([int(n["Resources"].get("CPU", 0)) for n in ray.nodes() if n["Alive"]]))
