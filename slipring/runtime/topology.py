"""Where a run's workers go, and what `auto` means on this machine."""

import contextlib
import os
import resource
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
import torch

from slipring.compiling.torch_internals import has_native_bf16
from slipring.configs import Config, ConfigError, TrainingConfig
from slipring.ipc.linux import usable_cores
from slipring.runtime.cluster.survey import choose_nodes

# Multiplications in an update that make one more thread worth its barriers.
WORK_A_THREAD = 20_000_000
# And a second thread worth waking, where it takes a piece of its own.
WORK_FOR_TWO = 12_000_000
# Collecting is a small part of a run if a vector step's updates take more multiplications than the
# first of these, and the second for each environment.
LEARNER_BOUND_WORK = 48_000_000, 4_000_000
# The launcher holds a doorbell, two pipes and a socket for each process, and some of its own.
FILES_A_PROCESS, SPARE_FILES = 4, 64


@dataclass(frozen=True, kw_only=True)
class Topology:
    """How many workers of each role a run has, and where: on this machine, or on a cluster."""

    cores: int
    # On a cluster these are nodes, each of which is one collector to the learner.
    num_collectors: int
    # What each node takes; None without a cluster.
    node_cpus: int | None
    # The most environments that one collector process has.
    envs_per_process: int
    learner_devices: tuple[str, ...]
    learner_threads: int
    # A `process`, a `thread` of the learner, or the cluster's `nodes`.
    inference_host: str

    @property
    def local_collectors(self) -> int:
        return 0 if self.node_cpus else self.num_collectors


def make_topology(
    config: Config,
    devices: tuple[str, ...],
    env_device: str,
    work: int,
    updates_per_step: int | None,
) -> Topology:
    """The topology of a config on this machine.

    `work` is the multiplications in an update. `updates_per_step` is None where collectors wait
    while the learner updates.
    """
    training, envs, cores = config.training, config.algo.num_envs, usable_cores()
    host, node_cpus, processes = training.inference_host, None, 1
    if config.cluster.address:
        (collectors, node_cpus), host = choose_nodes(config.cluster, envs), "nodes"
        processes = node_collectors(training, -(-envs // collectors), node_cpus)
    else:
        collectors = num_collectors(training, envs, cores, env_device)
    if host == "auto":
        host = "process" if devices[0] == "cpu" else "thread"
    local = 0 if node_cpus else collectors
    if updates_per_step is None:
        threads = learner_threads(cores + 1, 0, devices[0], work, 0, envs)
    else:
        threads = learner_threads(cores, local, devices[0], work, updates_per_step, envs)
    return Topology(
        cores=cores,
        num_collectors=collectors,
        node_cpus=node_cpus,
        envs_per_process=-(-envs // (collectors * processes)),
        learner_devices=devices,
        learner_threads=max(1, threads // len(devices)),
        inference_host=host,
    )


def learner_devices(training: TrainingConfig) -> tuple[str, ...]:
    """The device of each learner. On GPUs they take one each, from the one named on."""
    count = training.num_learners
    gpus = 0 if training.device == "cpu" else torch.cuda.device_count()
    if training.device == "cpu" or (
        training.device == "auto" and not (gpus and torch.cuda.is_available())
    ):
        return ("cpu",) * count
    first = int(training.device.partition(":")[2] or 0)
    if first >= gpus:
        raise ConfigError("training.device", f"{training.device} asked for, {gpus} GPUs found")
    if first + count > gpus:
        cause = (
            f"{count} learners need a GPU each, and there are {gpus - first} from cuda:{first} on"
        )
        raise ConfigError("training.num_learners", cause)
    return tuple(f"cuda:{first + rank}" for rank in range(count))


def precision(training: TrainingConfig, device: str) -> str:
    """The update's precision. Auto is bf16 only where that is native, since emulated it is slow."""
    if training.precision != "auto":
        return training.precision
    if device != "cpu":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if has_native_bf16() else "fp32"


def compiles_in_background(training: TrainingConfig) -> bool:
    """Whether eager code may run meanwhile. It rounds differently, so such a run cannot repeat."""
    return training.compile == "auto" and training.mode == "async"


def compiles(training: TrainingConfig, device: str) -> bool:
    """Whether to try compiling. A GPU needs no C++ compiler, since Triton builds its kernels."""
    if device != "cpu":
        return training.compile is not False
    compiler = os.environ.get("CXX", "g++")
    found = shutil.which(compiler) is not None
    if training.compile is True and not found:
        raise ConfigError(
            "training.compile", f"true needs a C++ compiler; {compiler} was not found"
        )
    return found and training.compile is not False


def num_collectors(training: TrainingConfig, num_envs: int, cores: int, env_device: str) -> int:
    if isinstance(training.num_collectors, int):
        if training.num_collectors > num_envs:
            raise ConfigError(
                "training.num_collectors",
                f"{training.num_collectors} collectors cannot share algo.num_envs={num_envs}",
            )
        return training.num_collectors
    if env_device != "cpu":
        return 1
    return min(num_envs, max(min(cores, 2), cores // 2))


def node_collectors(training: TrainingConfig, envs: int, cores: int) -> int:
    """A node's collectors: as many of `training.num_collectors` as it has environments for."""
    if isinstance(training.num_collectors, int):
        return min(training.num_collectors, envs)
    return num_collectors(training, envs, cores, "cpu")


@contextlib.contextmanager
def open_files_for(processes: int) -> Iterator[None]:
    """Raise the limit on open files meanwhile, if a launcher of so many processes needs that."""
    needed = psutil.Process().num_fds() + FILES_A_PROCESS * processes + SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard:
        raise ConfigError(
            "training.num_collectors",
            f"{processes} processes need {needed} open files, and the limit is {hard}; raise "
            "`ulimit -n`, or lower this key",
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, raised := (max(soft, needed), hard))
    try:
        yield
    finally:
        # Unless a run beside this one has raised it further.
        if resource.getrlimit(resource.RLIMIT_NOFILE) == raised:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def learner_threads(
    cores: int, collectors: int, device: str, work: int, updates_per_step: int, envs: int
) -> int:
    """The cores that the others leave, as far as an update of `work` can use them."""
    if device != "cpu":
        return 1
    spare, (a_step, an_env) = cores - collectors - 1, LEARNER_BOUND_WORK
    if work * updates_per_step > a_step + an_env * envs:
        # Collectors then come in short bursts. Under a steady load, a thread that shares its core
        # would hold the others up at every barrier.
        spare = max(spare, cores // 2, min(cores, 2))
    return max(1, min(spare, max(work // WORK_A_THREAD, 2 * (work >= WORK_FOR_TWO))))
