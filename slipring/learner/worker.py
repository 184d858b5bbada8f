"""The learner as a run hosts it: compiled, restored, and saved now and then and at the end."""

import contextlib
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from slipring.ipc.arena import Arena, SharingError
from slipring.ipc.channels import Channels
from slipring.ipc.control import Report, notify
from slipring.ipc.cuda_driver import DriverError, pinned
from slipring.learner.data_parallel import Follower, Leader
from slipring.learner.learner import DivergedError, Learner, LearnerPlan
from slipring.learner.replay import Shard
from slipring.learner.saver import FULL, CheckpointSaver
from slipring.learner.updater import Updater, UpdaterPlan
from slipring.storage.checkpoints import CheckpointError
from slipring.storage.initial_replay import InitialReplay


@dataclass(frozen=True, kw_only=True)
class TrainerPlan:
    learner: LearnerPlan
    updater: UpdaterPlan
    num_learners: int
    # The file through which several learners find each other.
    meeting: Path
    initial_replay: InitialReplay | None
    compile: bool
    run_dir: Path
    checkpoint_interval_s: float
    stored: dict[str, Any]


class FinalSaveError(RuntimeError):
    pass


# What a restart from the last checkpoint would only meet again.
FATAL = (DivergedError, CheckpointError, FinalSaveError, SharingError)


def follow(order: tuple[TrainerPlan, int], channels: Channels, report: Report) -> Follower:
    """The learner of a rank above zero."""
    plan, rank = order
    return Follower(plan.updater, Shard(rank, plan.num_learners), plan.meeting)


class LearnerWorker:
    waiting_on = Learner.waiting_on

    def __init__(self, plan: TrainerPlan, channels: Channels, report: Report) -> None:
        self._plan, self._report, self._warn = plan, report, partial(notify, report)
        self._cleanup = contextlib.ExitStack()
        if plan.learner.device.startswith("cuda"):
            torch.cuda.set_device(plan.learner.device)
        updater: Updater
        if plan.num_learners > 1:
            updater = Leader(plan.updater, Shard(0, plan.num_learners), plan.meeting)
        else:
            updater = Updater(plan.updater)
        self._cleanup.callback(updater.close)
        if plan.learner.device != "cpu":
            self._pin(channels.arena, plan.learner.device)
        self._learner = Learner(plan.learner, updater, channels)
        self._saver = CheckpointSaver(
            self._learner, plan.run_dir, plan.stored, channels.learner_bell.ring
        )
        self._cleanup.callback(self._saver.close)
        if not self._saver.restore(self._warn) and plan.initial_replay:
            updater.add(plan.initial_replay.rows())
        if plan.compile:
            report("state", state="compiling")
            updater.compile(self._warn)
        released = sum(ring.counts().rows_released for ring in channels.ingress)
        report("restored", progress=vars(self._learner.progress), rows_released=released)
        self._saving: Future[None] | None = None
        self._saved = self._position()
        self._next_save = time.monotonic() + plan.checkpoint_interval_s
        self.finished = False

    @property
    def state(self) -> str:
        return self._learner.state

    @property
    def doing(self) -> str:
        return self._learner.doing

    def _pin(self, arena: Arena, device: str) -> None:
        try:
            self._cleanup.enter_context(pinned(arena.memory, device))
        except DriverError as error:
            self._warn(
                f"Pinning the rings failed ({error}), so each copy to the GPU is waited for."
            )

    def step(self) -> bool:
        busy = self._learner.step()
        if self._learner.finished:
            self._save_at_end()
        elif self._saving is not None:
            if self._saving.done():
                self._collect_save()
        elif time.monotonic() >= self._next_save and self._saved != self._position():
            self._saved, self._saving = self._position(), self._saver.save()
        return busy

    def _position(self) -> tuple[int, ...]:
        progress = self._learner.progress
        return progress.steps, progress.updates, progress.rows_ingested

    def _collect_save(self) -> None:
        try:
            if self._saving is not None:
                self._saving.result()
        except OSError as error:
            self._saved = ()
            self._warn(f"a checkpoint could not be saved ({error}); the one before it stands")
        self._saving, self._next_save = None, time.monotonic() + self._plan.checkpoint_interval_s

    def _save_at_end(self) -> None:
        self._wait_for_save()
        self._collect_save()
        # A save that finds the disk full makes room for the next.
        for last in (False, True):
            if self._saved != self._position():
                self._saving = self._saver.save()
                self._wait_for_save()
                try:
                    self._saving.result()
                    break
                except OSError as error:
                    if last or error.errno not in FULL:
                        cause = f"the last checkpoint could not be saved: {error}"
                        raise FinalSaveError(cause) from error
        self.finished = True

    def _wait_for_save(self) -> None:
        """Reports for as long as the save gets on, so that only a stuck one counts as a hang."""
        replay = self._learner.updater.replay
        self._report("state", state="saving")
        while self._saving is not None and not self._saving.done():
            reached = replay.needed_from
            wait([self._saving], 1.0)
            if replay.needed_from != reached:
                self._report("state", state="saving")

    def stats(self) -> dict[str, Any]:
        return self._learner.stats()

    def close(self) -> None:
        self._cleanup.close()
