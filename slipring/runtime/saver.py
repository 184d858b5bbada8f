"""Writing a learner's checkpoints, and restoring a learner from them."""

import dataclasses
import json
import os
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from slipring.learner.learner import DivergedError, Learner
from slipring.policies.networks import Tensors
from slipring.runtime import checkpoints
from slipring.runtime.checkpoints import CHUNK_BYTES, FORMAT_VERSION, Segment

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

    def restore(self, warn: Callable[[str], None]) -> None:
        """Bring the learner to the run's newest usable checkpoint, if it has any."""
        if (self._root / "draft").exists():
            warn("an unfinished save was found, and is left out")
        if not checkpoints.folders(self._run_dir):
            return
        learner = self._learner
        checkpoint, state, segments = checkpoints.newest_usable(self._run_dir, warn)
        learner.updater.restore(state)
        learner.progress = checkpoint.progress
        if segments == checkpoint.segments:
            learner.replay.written, self._segments = checkpoint.held.start, segments
        for rows in checkpoint.rows(segments):
            learner.replay.add(rows)
        learner.progress.rows_ingested -= len(checkpoint.held) - len(learner.replay)
        warn(f"Resuming from checkpoint {checkpoint.folder.name}.")

    def save(self) -> Future[None]:
        """Begin a checkpoint, once the one before it is done. The result may be an `OSError`."""
        learner, replay = self._learner, self._learner.replay
        state = learner.updater.snapshot()
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise DivergedError(name, learner.progress.updates)
        held = range(replay.written - len(replay), replay.written)
        kept = [s for s in self._segments if s.first + s.count > held.start]
        replay.needed_from = max([held.start, *(s.first + s.count for s in kept)])
        new = list(replay.since(replay.needed_from))
        progress = dataclasses.asdict(learner.progress)
        return self._thread.submit(self._write, state, progress, held, kept, new)

    def _write(
        self,
        state: Tensors,
        progress: dict[str, Any],
        held: range,
        segments: list[Segment],
        new: list[Tensor],
    ) -> None:
        try:
            (self._root / "replay").mkdir(parents=True, exist_ok=True)
            taken = [int(folder.name) for folder in checkpoints.folders(self._run_dir)]
            name = f"{max(taken, default=0) + 1:06}"
            if new:
                segments.append(self._write_rows(f"{name}.rows", new))
            content = safetensors.torch.save(state)
            listed = [dataclasses.asdict(segment) for segment in segments]
            manifest = {
                "format_version": FORMAT_VERSION,
                **self._stored,
                "progress": progress,
                "state_crc32": zlib.crc32(content),
                "replay": {"first": held.start, "written": held.stop, "segments": listed},
            }
            self._commit(name, manifest, content)
            self._segments = segments
        finally:
            self._release(None)
            self._prune()

    def _write_rows(self, name: str, parts: list[Tensor]) -> Segment:
        path, first = self._root / "replay" / name, self._learner.replay.needed_from
        assert first is not None
        count = crc = 0
        with path.open("wb") as file:
            for part in parts:
                for rows in part.split(max(1, CHUNK_BYTES // part.shape[1])):
                    chunk = rows.cpu().numpy().data
                    file.write(chunk)
                    count, crc = count + len(rows), zlib.crc32(chunk, crc)
                    self._release(first + count)
        self._release(None)
        _sync(path, path.parent)
        return Segment(file=name, first=first, count=count, crc32=crc)

    def _release(self, needed_from: int | None) -> None:
        self._learner.replay.needed_from = needed_from
        self._wake()

    def _commit(self, name: str, manifest: dict[str, Any], state: bytes) -> None:
        draft, text = self._root / "draft", json.dumps(manifest, indent=1, default=str).encode()
        files = {
            "state.safetensors": state,
            "manifest.json": text,
            "manifest.crc32": b"%d\n" % zlib.crc32(text),
        }
        draft.mkdir(exist_ok=True)
        for file, content in files.items():
            (draft / file).write_bytes(content)
        _sync(*draft.iterdir(), draft)
        draft.rename(self._root / name)
        _sync(self._root, self._run_dir)

    def _prune(self) -> None:
        """Keep the latest few with their replay, and the best one's state."""
        known = list(checkpoints.readable(self._run_dir))
        latest = known[:KEEP_LATEST]
        kept = {c.folder for c in (*latest, *checkpoints.best_first(known)[:1])}
        used = {c.path_of(segment) for c in latest for segment in c.segments}
        used |= {self._root / "replay" / segment.file for segment in self._segments}
        for folder in checkpoints.folders(self._run_dir):
            if folder not in kept:
                # Renamed first, so that a kill cannot leave half a checkpoint under a number.
                shutil.rmtree(self._root / "draft", ignore_errors=True)
                folder.rename(self._root / "draft")
        shutil.rmtree(self._root / "draft", ignore_errors=True)
        for path in (self._root / "replay").glob("*.rows"):
            if path not in used:
                path.unlink()

    def close(self) -> None:
        self._thread.shutdown()


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
