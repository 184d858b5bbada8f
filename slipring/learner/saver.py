"""Writing a learner's checkpoints, and restoring a learner from them."""

import copy
import errno
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from slipring.data.progress import Progress
from slipring.data.tensors import Tensors
from slipring.learner.learner import DivergedError, Learner
from slipring.storage import checkpoints, recovery, segments
from slipring.storage.segments import Segment

KEEP_LATEST = 3
FULL = (errno.ENOSPC, errno.EDQUOT)


class CheckpointSaver:
    """The writer and restorer of a learner's checkpoints.

    The learner pauses only to copy its state. A thread writes the rows from where they lie.
    """

    def __init__(
        self,
        learner: Learner,
        run_dir: Path,
        stored: dict[str, Any],
        wake: Callable[[], None],
        *,
        with_replay: bool = True,
    ) -> None:
        """`wake` tells the learner that rows which it may be waiting to overwrite are free."""
        self._wake, self._with_replay = wake, with_replay
        self._learner, self._run_dir, self._stored = learner, run_dir, stored
        self._root = run_dir / "checkpoints"
        # The segments of the last checkpoint that reached the disk.
        self._segments: list[Segment] = []
        self._thread = ThreadPoolExecutor(1)

    def restore(self, warn: Callable[[str], None]) -> bool:
        """Bring the learner to the newest that is intact. False if the run has no checkpoint."""
        if (self._root / "draft").exists():
            warn("an unfinished save was found, and is left out")
        if not checkpoints.folders(self._run_dir):
            return False
        learner, updater = self._learner, self._learner.updater
        checkpoint, spans = recovery.newest_rows(self._run_dir, warn)
        state, learner.progress = recovery.newest_state(self._run_dir, checkpoint, warn)
        lost = len(checkpoint.held) - sum(len(span.numbers) for span in spans)
        updater.start_at(checkpoint.held.start)
        for rows in checkpoint.rows(spans):
            updater.add(rows)
        updater.restore(state)
        # After a loss the rows have new numbers, so the next save writes them all again.
        self._segments = [] if lost else checkpoint.segments
        if not spans and learner.progress.rows_ingested:
            learner.refill()
        learner.progress.rows_ingested -= min(lost, learner.progress.rows_ingested)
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
        held = range(replay.first if self._with_replay else replay.written, replay.written)
        kept = [s for s in self._segments if s.first + s.count > held.start]
        # Rows whose file has been deleted or cut short are still in memory.
        kept = list(itertools.takewhile(self._is_on_disk, kept))
        replay.needed_from = max([held.start, *(s.first + s.count for s in kept)])
        new = range(replay.needed_from, held.stop)
        return self._thread.submit(self._write, state, copy.copy(learner.progress), held, kept, new)

    def _write(
        self, state: Tensors, progress: Progress, held: range, parts: list[Segment], new: range
    ) -> None:
        keep = KEEP_LATEST
        try:
            (self._root / "replay").mkdir(parents=True, exist_ok=True)
            name = checkpoints.next_name(self._root)
            if new:
                parts.append(self._write_rows(f"{name}.rows", new))
            checkpoints.commit(self._root / name, self._stored, progress, state, held, parts)
            self._segments = parts
        except OSError as error:
            if error.errno in FULL:
                # The newest is worth more than those before it.
                keep = 1
            raise
        finally:
            self._release(None)
            self._prune(keep)

    def _write_rows(self, name: str, numbers: range) -> Segment:
        path, updater = self._root / "replay" / name, self._learner.updater

        def read(start: int, stop: int) -> np.ndarray:
            rows = updater.read(start, stop).numpy()
            self._release(stop)
            return rows

        compress = any(leaf.image_axis is not None for leaf in updater.schema.layout.leaves)
        segment = segments.write(path, numbers, updater.schema.nbytes, read, compress=compress)
        self._release(None)
        checkpoints.sync(path, path.parent)
        return segment

    def _is_on_disk(self, segment: Segment) -> bool:
        path, width = self._root / "replay" / segment.file, self._learner.updater.replay.row_bytes
        return path.is_file() and path.stat().st_size == segment.size(width)

    def _release(self, needed_from: int | None) -> None:
        self._learner.updater.replay.needed_from = needed_from
        self._wake()

    def _prune(self, keep: int) -> None:
        """Keep the latest few with their replay, and the best one's state."""
        known = list(checkpoints.readable(self._run_dir))
        latest = known[:keep]
        kept = {c.folder for c in (*latest, *checkpoints.best_first(known)[:1])}
        if keep < KEEP_LATEST:
            # Nothing has just been written, so the newest weights may be damaged ones.
            kept |= {c.folder for c, _ in itertools.islice(checkpoints.with_state(known, print), 1)}
        used = {c.path_of(segment) for c in latest for segment in c.segments}
        used |= {self._root / "replay" / segment.file for segment in self._segments}
        checkpoints.keep_only(self._root, kept)
        for path in (self._root / "replay").glob("*.rows"):
            if path not in used:
                path.unlink()

    def close(self) -> None:
        self._thread.shutdown()
