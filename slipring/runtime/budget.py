"""The memory and the disk that a run will take, checked before any is allocated."""

import contextlib
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from slipring.configs import ConfigError
from slipring.envs.backends import may_be_simulator
from slipring.ipc import cuda_driver
from slipring.ipc.linux import usable_memory
from slipring.learner.saver import KEEP_LATEST
from slipring.runtime.plan import Plan

# What a process takes before it holds any data, with and without torch.
TORCH_PROCESS = 300 * 2**20
PLAIN_PROCESS = 60 * 2**20
# What it takes of a GPU. An estimate.
CUDA_CONTEXT = 700 * 2**20
DISK = "disk"
# Reports and logs, for a start.
REPORTS = 2**20


@dataclass(frozen=True, kw_only=True)
class BudgetItem:
    """One line of a budget."""

    name: str
    nbytes: int
    device: str
    # The config key that most changes it.
    key: str


class Budget:
    """What a plan will take of each device's memory and of the disk, and the room there is."""

    def __init__(self, plan: Plan) -> None:
        self.items = _items(plan)
        devices = sorted({item.device for item in self.items} - {DISK})
        self.room = {device: memory_of(device) for device in devices}
        self.room[DISK] = _disk_room(plan.config.training.run_dir)

    def on(self, device: str) -> list[BudgetItem]:
        return [item for item in self.items if item.device == device]

    def check(self) -> None:
        """Raises `ConfigError` where the room is too little, naming the key to change."""
        for device, room in self.room.items():
            if (total := sum(item.nbytes for item in self.on(device))) > room:
                largest = max(self.on(device), key=lambda item: item.nbytes)
                has = size_text(room) + " free" * (device != "cpu")
                advice = ", make room or move training.run_dir" * (device == DISK)
                raise ConfigError(
                    largest.key,
                    f"the run needs {size_text(total)} on {device}, which has {has}; "
                    f"{largest.name} takes {size_text(largest.nbytes)}, so lower this key{advice}",
                )


def memory_of(device: str) -> int:
    """The bytes that a run may take. A GPU is often shared, so there it is those that are free."""
    if device == "cpu":
        return usable_memory()
    # What an earlier run in this process has left in torch's cache.
    torch.cuda.empty_cache()
    return cuda_driver.free_memory(device)


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def _items(plan: Plan) -> list[BudgetItem]:
    """What this machine will hold. A cluster's nodes are not counted."""
    algo, training, settings = plan.config.algo, plan.config.training, plan.settings
    placement, width, learners = (
        plan.placement,
        plan.schema.nbytes,
        len(plan.topology.learner_devices),
    )
    capacity, sharded = plan.learner.updater.replay.replay_capacity, plan.learner.updater.sharded
    capacity_key = "algo.rollout_steps" if plan.learner.updater.passes else "algo.replay_capacity"
    replay = capacity * width
    # Checkpoints hold no more rows than the run makes, and each frame once.
    saved = min(capacity, training.total_steps * (1 + algo.her_goals)) * training.save_replay
    if frames := plan.learner.updater.frames:
        replay = frames.nbytes(capacity)
    saved = replay * saved // capacity
    replay += capacity * (5 * algo.prioritized + 8 * bool(algo.memory))
    networks, size = plan.algorithm.memory(0), settings.batch_size // learners
    batch = plan.algorithm.memory(size) - networks + size * width
    rows = []
    for device in plan.topology.learner_devices:
        rows += [
            ("the replay", replay // (learners if sharded else 1), device, capacity_key),
            ("the networks' state", networks, device, "algo.hidden_sizes"),
            ("one update", batch, device, "algo.batch_size"),
        ]
    slot_rows = settings.replay_ingress_slot_rows
    if plan.topology.node_cpus:
        slot_rows = min(slot_rows, -(-algo.num_envs // plan.topology.num_collectors))
    ingress = plan.topology.num_collectors * settings.replay_ingress_depth * slot_rows * width
    rows.append(
        ("the ingress", ingress, placement.ring_device, "training.replay_ingress_slot_rows")
    )
    collectors = plan.topology.local_collectors
    if collectors:
        where = "cpu" if placement.env_device == "cpu" else placement.ring_device
        rows.append(
            ("collectors' data", algo.num_envs * (algo.n_step + 3) * width, where, "algo.num_envs")
        )
    with_torch = (
        1 + learners + (plan.topology.inference_host != "thread") + bool(training.eval_interval)
    )
    code = with_torch * TORCH_PROCESS + collectors * PLAIN_PROCESS
    if plan.source.components or {placement.ring_device, placement.env_device} != {"cpu"}:
        code += collectors * (TORCH_PROCESS - PLAIN_PROCESS)
    code = TORCH_PROCESS if training.mode == "serial" else code
    rows.append(("the processes' code", code, "cpu", "training.num_collectors"))
    for device, count in _contexts(plan, collectors).items():
        rows.append(("CUDA contexts", count * CUDA_CONTEXT, device, "training.num_collectors"))
    rows += [
        ("the saved replay", saved, DISK, capacity_key),
        # The latest, the best and the one being written, each without gradients and new values.
        (
            "the saved state",
            REPORTS + (KEEP_LATEST + 2) * networks * 2 // 3,
            DISK,
            "algo.hidden_sizes",
        ),
    ]
    return [BudgetItem(name=n, nbytes=b, device=d, key=k) for n, b, d, k in rows]


def _contexts(plan: Plan, collectors: int) -> Counter[str]:
    """How many processes use each GPU."""
    training, placement, ring = plan.config.training, plan.placement, plan.placement.ring_device
    env = "cuda:0" if placement.env_device == "cuda" else placement.env_device
    # A collector takes its ring's GPU as the current one.
    stepped_on = ring if placement.env_device == "cuda" and ring != "cpu" else env
    processes = [{ring, "cpu" if may_be_simulator(plan.config.env) else env}]
    processes += [{device} for device in plan.topology.learner_devices]
    processes += [{placement.server_device}] * (plan.topology.inference_host == "process")
    processes += [{stepped_on, ring}] * collectors + [{env}] * bool(training.eval_interval)
    if training.mode == "serial":
        processes = [set().union(*processes)]
    return Counter(device for used in processes for device in sorted(used - {"cpu"}))


def _disk_room(run_dir: str | None) -> int:
    """What is free, and what the run's own checkpoints take already."""
    path = Path(os.path.expanduser(run_dir or "runs")).absolute()
    free = shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free
    with contextlib.suppress(OSError):
        return free + sum(file.stat().st_size for file in path.glob("checkpoints/*/*"))
    return free
