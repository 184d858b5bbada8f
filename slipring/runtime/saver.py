"""Writing a learner's checkpoints, and restoring a learner from them."""

import copy
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slipring.learner.learner import DivergedError, Learner
from slipring.learner.progress import Progress
from slipring.policies.networks import Tensors
from slipring.runtime import checkpoints
from slipring.runtime.checkpoints import CHUNK_BYTES, Segment

KEEP_LATEST = 3


class Saver:
    """The learner pauses only to copy its state. A thread writes the rows from where they lie."""

    def __init__(
        self, learner: Learner, run_dir: Path, stored: dict[str, Any], wake: Callable[[], None]
    ) -> None:
        """`wake` tells the learner that rows which it may be waiting to overwrite are free."""
        self._wake = wake
        self._learner, self._run_dir, self._stored = learner, run_dir, stored
        self._root = run_dir / "checkpoints"
        # The segments of the last checkpoint that reached the disk.
        self._segments: list[Segment] = []
        self._thread = ThreadPoolExecutor(1)

    def restore(self, warn: Callable[[str], None]) -> bool:
        """Bring the learner to the run's newest usable checkpoint. False if it has none."""
        if (self._root / "draft").exists():
            warn("an unfinished save was found, and is left out")
        if not checkpoints.folders(self._run_dir):
            return False
        learner, updater = self._learner, self._learner.updater
        checkpoint, state, segments = checkpoints.newest_usable(self._run_dir, warn)
        if segments == checkpoint.segments:
            updater.start_at(checkpoint.held.start)
            self._segments = segments
        for rows in checkpoint.rows(segments):
            updater.add(rows)
        updater.restore(state)
        learner.progress = checkpoint.progress
        damaged = len(checkpoint.held) - sum(len(checkpoint.held_in(s)) for s in segments)
        learner.progress.rows_ingested -= min(damaged, learner.progress.rows_ingested)
        warn(f"Resuming from checkpoint {checkpoint.folder.name}.")
        return True

    def save(self) -> Future[None]:
        """Begin a checkpoint, once the one before it is done. The result may be an `OSError`."""
        learner, replay = self._learner, self._learner.updater.replay
        # A slot that is saved but not freed would be read again by a restarted learner.
        learner.pending.settle(wait=True)
        state = learner.updater.snapshot()
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise DivergedError(name, learner.progress.updates)
        held = range(replay.first, replay.written)
        kept = [s for s in self._segments if s.first + s.count > held.start]
        replay.needed_from = max([held.start, *(s.first + s.count for s in kept)])
        new = range(replay.needed_from, held.stop)
        return self._thread.submit(self._write, state, copy.copy(learner.progress), held, kept, new)

    def _write(
        self, state: Tensors, progress: Progress, held: range, segments: list[Segment], new: range
    ) -> None:
        try:
            (self._root / "replay").mkdir(parents=True, exist_ok=True)
            name = checkpoints.next_name(self._root)
            if new:
                segments.append(self._write_rows(f"{name}.rows", new))
            checkpoints.commit(self._root / name, self._stored, progress, state, held, segments)
            self._segments = segments
        finally:
            self._release(None)
            self._prune()

    def _write_rows(self, name: str, numbers: range) -> Segment:
        path, updater, crc = self._root / "replay" / name, self._learner.updater, 0
        stride = max(1, CHUNK_BYTES // updater.replay.row_bytes)
        with path.open("wb") as file:
            for start in numbers[::stride]:
                stop = min(start + stride, numbers.stop)
                chunk = updater.read(start, stop).numpy().data
                self._release(stop)
                file.write(chunk)
                crc = zlib.crc32(chunk, crc)
        self._release(None)
        checkpoints.sync(path, path.parent)
        return Segment(file=name, first=numbers.start, count=len(numbers), crc32=crc)

    def _release(self, needed_from: int | None) -> None:
        self._learner.updater.replay.needed_from = needed_from
        self._wake()

    def _prune(self) -> None:
        """Keep the latest few with their replay, and the best one's state."""
        known = list(checkpoints.readable(self._run_dir))
        latest = known[:KEEP_LATEST]
        kept = {c.folder for c in (*latest, *checkpoints.best_first(known)[:1])}
        used = {c.path_of(segment) for c in latest for segment in c.segments}
        used |= {self._root / "replay" / segment.file for segment in self._segments}
        checkpoints.keep_only(self._root, kept)
        for path in (self._root / "replay").glob("*.rows"):
            if path not in used:
                path.unlink()

    def close(self) -> None:
        self._thread.shutdown()
