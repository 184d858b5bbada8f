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

from slipring.learner.learner import DivergedError, Learner
from slipring.runtime import checkpoints
from slipring.runtime.checkpoints import CHUNK_BYTES, FORMAT_VERSION, Segment

KEEP_LATEST = 3


class Saver:
    """The learner pauses only to hand its new rows to the kernel; a thread waits for the disk."""

    def __init__(self, learner: Learner, run_dir: Path, stored: dict[str, Any]) -> None:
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
        warn(
            f"Resuming from checkpoint {checkpoint.folder.name}, at {learner.progress.steps:,} steps."
        )

    def save(self) -> Future[None]:
        """Begin a checkpoint. The one before it must be done. Either half may raise `OSError`."""
        learner, replay = self._learner, self._learner.replay
        state = learner.updater.snapshot()
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise DivergedError(name, learner.progress.updates)
        (self._root / "replay").mkdir(parents=True, exist_ok=True)
        taken = [int(folder.name) for folder in checkpoints.folders(self._run_dir)]
        name = f"{max(taken, default=0) + 1:06}"
        first = replay.written - len(replay)
        segments = [s for s in self._segments if s.first + s.count > first]
        saved = max([first, *(s.first + s.count for s in segments)])
        try:
            if saved < replay.written:
                segments.append(self._write_rows(f"{name}.rows", saved))
        except OSError:
            self._prune()
            raise
        content = safetensors.torch.save(state)
        manifest = {
            "format_version": FORMAT_VERSION,
            **self._stored,
            "progress": dataclasses.asdict(learner.progress),
            "state_crc32": zlib.crc32(content),
            "replay": {
                "first": first,
                "written": replay.written,
                "segments": [dataclasses.asdict(segment) for segment in segments],
            },
        }
        return self._thread.submit(self._commit, name, manifest, content, segments)

    def _write_rows(self, name: str, first: int) -> Segment:
        replay, crc = self._learner.replay, 0
        with (self._root / "replay" / name).open("wb") as file:
            for part in replay.since(first):
                for rows in part.split(max(1, CHUNK_BYTES // part.shape[1])):
                    chunk = rows.cpu().numpy().data
                    file.write(chunk)
                    crc = zlib.crc32(chunk, crc)
        return Segment(file=name, first=first, count=replay.written - first, crc32=crc)

    def _commit(
        self, name: str, manifest: dict[str, Any], state: bytes, segments: list[Segment]
    ) -> None:
        draft, replay = self._root / "draft", self._root / "replay"
        text = json.dumps(manifest, indent=1, default=str).encode()
        files = {
            "state.safetensors": state,
            "manifest.json": text,
            "manifest.crc32": b"%d\n" % zlib.crc32(text),
        }
        try:
            draft.mkdir(exist_ok=True)
            for file, content in files.items():
                (draft / file).write_bytes(content)
            newest = [replay / segment.file for segment in segments[-1:]]
            for path in (*(draft / file for file in files), draft, *newest, replay):
                _sync(path)
            draft.rename(self._root / name)
            self._segments = segments
            _sync(self._root)
        finally:
            self._prune()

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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
