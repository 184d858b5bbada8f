"""The memory that a run will take, checked before any is allocated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from slipring.configs import ConfigError
from slipring.ipc.linux import usable_memory
from slipring.learner.frames import stored_bytes

if TYPE_CHECKING:
    from slipring.runtime.plan import Plan

# What a process takes before it holds any data, with and without torch.
TORCH_PROCESS = 300 * 2**20
PLAIN_PROCESS = 60 * 2**20
# What it takes of a GPU. An estimate.
CUDA_CONTEXT = 700 * 2**20


@dataclass(frozen=True, kw_only=True)
class Expense:
    name: str
    nbytes: int
    device: str
    # The config key that most changes it.
    key: str


def memory_of(device: str) -> int:
    if not device.startswith("cuda"):
        return usable_memory()
    return int(torch.cuda.get_device_properties(device).total_memory)


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def expenses(plan: Plan) -> tuple[Expense, ...]:
    """What this machine will hold. A cluster's nodes are not counted."""
    algo, training, settings = plan.config.algo, plan.config.training, plan.settings
    placement, width, learners = plan.placement, plan.schema.nbytes, len(plan.learner_devices)
    replay = algo.replay_capacity * width
    if plan.frame_reach:
        replay = stored_bytes(algo.replay_capacity, plan.schema, plan.frame_reach)
    replay += 5 * algo.replay_capacity * algo.prioritized
    networks, size = plan.algorithm.memory(0), settings.batch_size // learners
    batch = plan.algorithm.memory(size) - networks + size * width
    rows = []
    for device in plan.learner_devices:
        rows += [
            ("the replay", replay // learners, device, "algo.replay_capacity"),
            ("the networks' state", networks, device, "algo.hidden_sizes"),
            ("one update", batch, device, "algo.batch_size"),
        ]
    slot_rows = settings.replay_ingress_slot_rows
    if plan.node_cpus:
        slot_rows = min(slot_rows, -(-algo.num_envs // plan.num_collectors))
    ingress = plan.num_collectors * settings.replay_ingress_depth * slot_rows * width
    rows.append(
        ("the ingress", ingress, placement.ring_device, "training.replay_ingress_slot_rows")
    )
    collectors = 0 if plan.node_cpus else plan.num_collectors
    if collectors:
        where = "cpu" if placement.env_device == "cpu" else placement.ring_device
        rows.append(
            ("collectors' data", algo.num_envs * (algo.n_step + 3) * width, where, "algo.num_envs")
        )
    with_torch = 1 + learners + (plan.inference_host != "thread") + bool(training.eval_interval)
    code = with_torch * TORCH_PROCESS + collectors * PLAIN_PROCESS
    if plan.source.components or placement.ring_device != "cpu":
        code += collectors * (TORCH_PROCESS - PLAIN_PROCESS)
    code = TORCH_PROCESS if training.mode == "serial" else code
    rows.append(("the processes' code", code, "cpu", "training.num_collectors"))
    for rank, device in enumerate(plan.learner_devices):
        if device != "cpu":
            sharing = (plan.inference_host == "process") + (1 + collectors) * (
                placement.ring_device == device
            )
            rows.append(
                (
                    "CUDA contexts",
                    (1 + sharing * (rank == 0)) * CUDA_CONTEXT,
                    device,
                    "training.num_collectors",
                )
            )
    return tuple(Expense(name=n, nbytes=b, device=d, key=k) for n, b, d, k in rows)


def check_budget(expenses: Sequence[Expense]) -> None:
    for device in {expense.device for expense in expenses}:
        here = [expense for expense in expenses if expense.device == device]
        total, memory = sum(expense.nbytes for expense in here), memory_of(device)
        if total > memory:
            largest = max(here, key=lambda expense: expense.nbytes)
            raise ConfigError(
                largest.key,
                f"the run needs {size_text(total)} on {device}, which has {size_text(memory)}; "
                f"{largest.name} takes {size_text(largest.nbytes)}, so lower this key",
            )
