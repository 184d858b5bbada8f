"""Data-parallel learners on torch.distributed.

The leader is the run's one `Learner`. It announces each call on its `Updater`, and the followers
make the same call on theirs. So pacing, publishing and the checkpoint format know nothing of them.
"""

import datetime
import enum
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch import distributed as dist

from slipring.compiling.compiler import Builds
from slipring.compiling.torch_internals import sum_over_group
from slipring.data.tensors import Tensors
from slipring.learner.replay import Shard
from slipring.learner.updater import Updater, UpdaterSpec


class _Call(enum.IntEnum):
    IDLE, COMPILE, START_AT, ADD, UPDATE, SNAPSHOT, RESTORE, CLOSE = range(8)


@dataclass(frozen=True)
class GroupMean:
    """The mean of a tensor over all learners.

    A functional collective, so that it traces into the compiled update.
    """

    group: str
    count: int

    def __call__(self, tensor: Tensor) -> Tensor:
        return sum_over_group(tensor, self.group) / self.count


class _Member(Updater):
    """Each method's collectives are the same on every rank."""

    def __init__(self, spec: UpdaterSpec, shard: Shard, meeting: Path) -> None:
        """`meeting` is a new file, through which the learners find each other."""
        self._meeting = meeting
        # The learners share a machine, so nothing listens beyond it.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        # The supervisor decides what is a hang.
        forever = datetime.timedelta(days=365)
        dist.init_process_group(
            "gloo" if spec.devices[0] == "cpu" else "cpu:gloo,cuda:nccl",
            store=dist.FileStore(str(meeting), shard.count),  # type: ignore[attr-defined]
            rank=shard.rank,
            world_size=shard.count,
            timeout=forever,
        )
        assert dist.group.WORLD is not None
        super().__init__(spec, shard, GroupMean(dist.group.WORLD.group_name, shard.count))
        # Only the update uses the default group. Gloo frees a tensor from Python under its group's
        # lock, for which it needs the GIL; a compiled update holds the GIL, and needs that lock.
        self._calls = dist.new_group(timeout=forever)
        # A saving thread gathers rows while updates go on, so it has a group of its own.
        self._saving = dist.new_group(backend="gloo", timeout=forever)

    def _told(self, tensor: Tensor, group: Any = None) -> Tensor:
        dist.broadcast(tensor, 0, group or self._calls)
        return tensor

    def _unanimous(self, fine: bool) -> bool:
        dist.all_reduce(votes := torch.tensor(int(fine)), dist.ReduceOp.MIN, self._calls)
        return bool(votes)

    def _joined(self, own: Tensor, start: int, stop: int, group: Any = None) -> Tensor:
        """On the leader, all ranks' values for the rows of those numbers, in order."""
        joined = own.new_zeros(stop - start, *own.shape[1:])
        joined[self.replay.mine(start)] = own
        dist.reduce(joined, 0, group=group or self._calls)
        return joined

    def read(self, start: int, stop: int) -> Tensor:
        return self._joined(super().read(start, stop), start, stop, self._saving)

    def snapshot(self) -> Tensors:
        tensors, replay = super().snapshot(), self.replay
        if replay.priorities:
            own = tensors["replay.priorities"]
            tensors["replay.priorities"] = self._joined(own, replay.first, replay.written)
            dist.reduce(tensors["replay.highest"], 0, dist.ReduceOp.MAX, self._calls)
        return tensors


class Leader(_Member):
    """The `Updater` of rank 0, which announces each of its calls to the followers."""

    def _announce(self, call: _Call, first: int = 0, second: int = 0) -> None:
        self._told(torch.tensor([call, first, second]))

    def compile(self, warn: Callable[[str], None] = print, builds: Builds | None = None) -> None:
        self._announce(_Call.COMPILE)
        super().compile(warn, builds)

    def start_at(self, number: int) -> None:
        self._announce(_Call.START_AT, number)
        super().start_at(number)

    def add(self, rows: Tensor) -> None:
        if len(rows):
            self._announce(_Call.ADD, len(rows))
            super().add(self._told(rows.to(self.rows.device).contiguous()))

    def update(self, done: int, most: int = 1) -> int:
        self._announce(_Call.UPDATE, done, most)
        return super().update(done, most)

    def read_metrics(self) -> tuple[dict[str, float], int, int]:
        # So that the followers report too, when there is nothing else for them.
        self._announce(_Call.IDLE)
        return super().read_metrics()

    def read(self, start: int, stop: int) -> Tensor:
        if not self._spec.sharded:
            return self.replay.read(start, stop)
        self._told(torch.tensor([start, stop]), self._saving)
        return super().read(start, stop)

    def snapshot(self) -> Tensors:
        self._announce(_Call.SNAPSHOT)
        return super().snapshot()

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        content = bytearray(safetensors.torch.save(dict(snapshot)))
        self._announce(_Call.RESTORE, len(content))
        self._told(torch.frombuffer(content, dtype=torch.uint8))
        super().restore(snapshot)

    def close(self) -> None:
        self._told(torch.tensor([0, 0]), self._saving)
        self._announce(_Call.CLOSE)
        dist.barrier(self._saving)
        self._meeting.unlink(missing_ok=True)


class Follower:
    """A worker whose `step` waits for the leader's next call."""

    state, waiting_on, doing = "running", "learner", "follow"

    def __init__(self, spec: UpdaterSpec, shard: Shard, meeting: Path) -> None:
        if (device := spec.devices[shard.rank]) != "cpu":
            torch.cuda.set_device(device)
        self.updater = _Member(spec, shard, meeting)
        self.finished = False
        self._reader = threading.Thread(target=self._serve_saves, daemon=True)
        self._reader.start()

    def step(self) -> bool:
        updater, told = self.updater, self.updater._told
        call, first, second = told(torch.zeros(3, dtype=torch.int64)).tolist()
        match call:
            case _Call.COMPILE:
                updater.compile()
            case _Call.START_AT:
                updater.start_at(first)
            case _Call.ADD:
                updater.add(told(updater.rows.new_empty(first, updater.rows.shape[1])))
            case _Call.UPDATE:
                updater.update(first, second)
            case _Call.SNAPSHOT:
                updater.snapshot()
            case _Call.RESTORE:
                content = told(torch.empty(first, dtype=torch.uint8)).numpy().tobytes()
                updater.restore(safetensors.torch.load(content))
        self.finished = call == _Call.CLOSE
        return True

    def _serve_saves(self) -> None:
        updater = self.updater
        while True:
            start, stop = updater._told(torch.zeros(2, dtype=torch.int64), updater._saving).tolist()
            if start == stop:
                return
            # The leader may ask before the main thread here has stored the last of those rows.
            while updater.replay.stored < stop:
                time.sleep(0.001)
            updater.read(start, stop)

    def stats(self) -> dict[str, Any]:
        updater = self.updater
        return {
            "replay_rows": len(updater.replay)
            // (updater.shard.count if updater._spec.sharded else 1)
        }

    def close(self) -> None:
        self._reader.join()
        dist.barrier(self.updater._saving)
