"""The memory that a run will take, checked before any is allocated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from slipring.configs import ConfigError
from slipring.ipc.linux import usable_memory

# What a process takes before it holds any data, with and without torch.
TORCH_PROCESS = 300 * 2**20
PLAIN_PROCESS = 60 * 2**20


@dataclass(frozen=True, kw_only=True)
class Expense:
    name: str
    nbytes: int
    device: str
    # The config key that most changes it.
    key: str


def memory_of(device: str) -> int:
    if device == "cpu":
        return usable_memory()
    return int(torch.cuda.get_device_properties(device).total_memory)


def size_text(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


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
