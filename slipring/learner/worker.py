"""The learner as a run hosts it: compiled, restored, and saved now and then and at the end."""

import contextlib
import copy
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from slipring.compiling.compiler import Builds
from slipring.ipc.arena import Arena, SharingError
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels
from slipring.ipc.cuda_driver import DriverError, pinned
from slipring.ipc.records import Report, Restored, StateChange, warner
from slipring.learner.data_parallel import Follower, Leader
from slipring.learner.learner import DivergedError, Learner, LearnerSpec
from slipring.learner.replay import Shard
from slipring.learner.saver import FULL, CheckpointSaver
from slipring.learner.updater import Updater, UpdaterSpec
from slipring.storage.checkpoints import CheckpointError
from slipring.storage.initial_replay import InitialReplay
from slipring.storage.initial_weights import initial_weights


@dataclass(frozen=True, kw_only=True)
class LearnerWorkerSpec:
    """What every learner of a run needs."""

    learner: LearnerSpec
    updater: UpdaterSpec
    initial_replay: InitialReplay | None
    # The run whose weights a new one starts with.
    init_from: Path | None
    compile: bool
    # Whether to make eager updates while the compiler works.
    in_background: bool
    checkpoint_interval_s: float
    save_replay: bool
    # What each checkpoint's manifest says of the run.
    stored: dict[str, Any]


class FinalSaveError(RuntimeError):
    """A run's last checkpoint could not be written."""


# What a restart from the last checkpoint would only meet again.
FATAL = (DivergedError, CheckpointError, FinalSaveError, SharingError)


def make_learner(
    spec: LearnerWorkerSpec, life: Assignment, channels: Channels, report: Report
) -> "LearnerWorker | Follower":
    """The worker of rank `life.index`."""
    if life.index == 0:
        return LearnerWorker(spec, life, channels, report)
    return Follower(spec.updater, Shard(life.index, len(spec.updater.devices)), _meeting(life))


def _meeting(life: Assignment) -> Path:
    """The file through which several learners find each other."""
    path = life.among_logs(f".learners-{life.launch}-{life.epoch}")
    assert path is not None
    return path


class LearnerWorker:
    """The worker that restores, compiles, steps and saves a `Learner`."""

    waiting_on = Learner.waiting_on

    def __init__(
        self, spec: LearnerWorkerSpec, life: Assignment, channels: Channels, report: Report
    ) -> None:
        self._spec, self._report, self._warn = spec, report, warner(report)
        self._cleanup, devices = contextlib.ExitStack(), spec.updater.devices
        if devices[0] != "cpu":
            torch.cuda.set_device(devices[0])
        updater: Updater
        if len(devices) > 1:
            updater = Leader(spec.updater, Shard(0, len(devices)), _meeting(life))
        else:
            updater = Updater(spec.updater)
        self._cleanup.callback(updater.close)
        if devices[0] != "cpu":
            self._pin(channels.arena, devices[0])
        self._learner, wake = Learner(spec.learner, updater, channels), channels.learner_bell.ring
        assert life.run_dir is not None
        self._saver = CheckpointSaver(
            self._learner, life.run_dir, spec.stored, wake, with_replay=spec.save_replay
        )
        self._cleanup.callback(self._saver.close)
        if not self._saver.restore(self._warn):
            self._begin(updater)
        self._builds: Builds | None = None
        if spec.compile:
            report(StateChange("compiling"))
            self._builds = updater.start_builds() if spec.in_background else None
            if self._builds is None or self._builds.due:
                self._compile()
            else:
                self._warn("The update is being compiled. Until that is done, training is slower.")
        released = sum(ring.counts().rows_released for ring in channels.ingress)
        report(Restored(progress=copy.copy(self._learner.progress), rows_released=released))
        self._saving: Future[None] | None = None
        self._saved = self._position()
        self._next_save = time.monotonic() + spec.checkpoint_interval_s
        self.finished = False

    @property
    def state(self) -> str:
        return self._learner.state

    @property
    def doing(self) -> str:
        return self._learner.doing

    def _begin(self, updater: Updater) -> None:
        """Take what a new run starts with. The launcher has checked it, and said what it found."""
        spec = self._spec
        if spec.init_from:
            taken = initial_weights(spec.init_from, spec.updater.algorithm, print)
            updater.restore(updater.snapshot() | taken)
        if spec.initial_replay:
            updater.add(spec.initial_replay.rows())

    def _pin(self, arena: Arena, device: str) -> None:
        try:
            self._cleanup.enter_context(pinned(arena.memory, device))
        except DriverError as error:
            self._warn(
                f"Pinning the rings failed ({error}), so each copy to the GPU is waited for."
            )

    def _compile(self) -> None:
        builds, self._builds = self._builds, None
        self._learner.updater.compile(self._warn, builds)

    def step(self) -> bool:
        if self._builds and self._builds.due:
            self._compile()
        busy = self._learner.step()
        if self._learner.finished:
            self._save_at_end()
        elif self._saving is not None:
            if self._saving.done():
                self._collect_save()
        elif time.monotonic() >= self._next_save and self._has_news():
            self._saved, self._saving = self._position(), self._saver.save()
        return busy

    def _has_news(self) -> bool:
        return self._learner.can_save and self._saved != self._position()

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
        self._saving, self._next_save = None, time.monotonic() + self._spec.checkpoint_interval_s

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
        self._report(StateChange("saving"))
        while self._saving is not None and not self._saving.done():
            reached = replay.needed_from
            wait([self._saving], 1.0)
            if replay.needed_from != reached:
                self._report(StateChange("saving"))

    def stats(self) -> dict[str, Any]:
        training, figures = self._learner.stats()
        self._report(training)
        return figures

    def close(self) -> None:
        self._cleanup.close()
