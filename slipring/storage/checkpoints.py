"""The checkpoint format. Nothing in it is pickled or executed.

    checkpoints/000012/manifest.json      format version, config, layout, counters, checksums
    checkpoints/000012/manifest.copy      the same again, since nothing opens without it
    checkpoints/000012/manifest.crc32
    checkpoints/000012/state.safetensors  networks, targets, optimizers, normaliser, RNG
    checkpoints/replay/000012.rows        the packed rows that were new at that save
    checkpoints/best/000003/              the best evaluated policy, with no replay

A folder gets its number by a rename, once all that it lists is on disk. Checkpoints share the
replay's segments, so that a save writes only what is new.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from slipring.configs.schema import Config
from slipring.configs.tree import build_config
from slipring.data.progress import Progress
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors
from slipring.policies.actions import ActionSpec
from slipring.storage import segments
from slipring.storage.config_migrations import config_values
from slipring.storage.migrations import migrate
from slipring.storage.ranking import rank
from slipring.storage.segments import Segment, Span

FORMAT_VERSION = 3
# The folder of `checkpoints/` that the evaluator writes to.
BEST = "best"


class CheckpointError(RuntimeError):
    """A run's checkpoints cannot be used."""


class DamagedError(CheckpointError):
    """One file is missing or fails its checksum."""


class Checkpoint:
    """One saved checkpoint, with its manifest migrated to the current format."""

    def __init__(self, folder: Path) -> None:
        """Reads and verifies the manifest."""
        self.folder = folder
        self.manifest: dict[str, Any] = json.loads(_read_manifest(folder))
        if (version := self.manifest["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this Slipring reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        migrate(self.manifest)
        self.progress = Progress(**self.manifest["progress"])
        self.schema = RowSchema.from_json(self.manifest["schema"])
        self.segments = [Segment(**segment) for segment in self.manifest["replay"]["segments"]]
        # The replay held the rows numbered in this range.
        self.held = range(self.manifest["replay"]["first"], self.manifest["replay"]["written"])

    @property
    def config(self) -> Config:
        return build_config(config_values(self.manifest))

    @property
    def actions(self) -> ActionSpec:
        return ActionSpec.from_json(self.manifest["actions"])

    def state(self) -> Tensors:
        path = self.folder / "state.safetensors"
        content = _read(path)
        if zlib.crc32(content) != self.manifest["state_crc32"]:
            raise DamagedError(f"{path} is missing or fails its checksum")
        return safetensors.torch.load(content)

    def path_of(self, segment: Segment) -> Path:
        return self.folder.parent / "replay" / Path(segment.file).name

    def intact(self, segment: Segment) -> Iterator[Span]:
        """The held rows of those blocks that pass their checksum."""
        for block in range(len(segment.crc32s)):
            numbers = segment.numbers(block)
            held = range(max(numbers.start, self.held.start), numbers.stop)
            if held and segments.is_intact(
                self.path_of(segment), segment, block, self.schema.nbytes
            ):
                yield Span(segment, block, held)

    def rows(self, spans: Iterable[Span]) -> Iterator[torch.Tensor]:
        """Their rows, in order, in chunks of `[N, bytes]`."""
        for span in spans:
            chunks = segments.read(self.path_of(span.segment), span, self.schema.nbytes)
            yield from map(torch.from_numpy, chunks)


def _read_manifest(folder: Path) -> bytes:
    """The manifest, if any two of it, its copy and its checksum agree."""
    first, copy, checksum = (_read(folder / f"manifest.{end}") for end in ("json", "copy", "crc32"))
    for content in filter(None, (first, copy)):
        if first == copy or checksum.strip() == b"%d" % zlib.crc32(content):
            return content
    raise DamagedError(f"{folder / 'manifest.json'} is missing or fails its checksum")


def next_name(root: Path) -> str:
    """The name of the next checkpoint in `root`."""
    return f"{max((int(folder.name) for folder in _numbered(root)), default=0) + 1:06}"


def commit(
    folder: Path,
    stored: dict[str, Any],
    progress: Progress,
    state: Tensors,
    held: range = range(0),
    parts: Sequence[Segment] = (),
) -> None:
    """Write a checkpoint whose `parts` of the replay are on disk already."""
    content, listed = safetensors.torch.save(state), [asdict(segment) for segment in parts]
    manifest = {
        "format_version": FORMAT_VERSION,
        **stored,
        "progress": asdict(progress),
        "state_crc32": zlib.crc32(content),
        "replay": {"first": held.start, "written": held.stop, "segments": listed},
    }
    draft, text = folder.with_name("draft"), json.dumps(manifest, indent=1, default=str).encode()
    files = {
        "state.safetensors": content,
        "manifest.json": text,
        "manifest.copy": text,
        "manifest.crc32": b"%d\n" % zlib.crc32(text),
    }
    draft.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (draft / name).write_bytes(data)
    sync(*draft.iterdir(), draft)
    draft.rename(folder)
    sync(folder.parent, folder.parent.parent)


def keep_only(root: Path, kept: Collection[Path]) -> None:
    """Delete the numbered checkpoints in `root` that are not `kept`."""
    for folder in _numbered(root):
        if folder not in kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under a number.
            shutil.rmtree(root / "draft", ignore_errors=True)
            folder.rename(root / "draft")
    shutil.rmtree(root / "draft", ignore_errors=True)


def sync(*paths: Path) -> None:
    """Flush these files and folders to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read(path: Path) -> bytes:
    with segments.damage_aside():
        return path.read_bytes()
    return b""


def _numbered(root: Path) -> list[Path]:
    found = [path for path in root.glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


def folders(run_dir: Path, kind: str = "") -> list[Path]:
    """The run's checkpoint folders, or with `BEST` the evaluator's, newest first."""
    return _numbered(run_dir / "checkpoints" / kind)


def readable(
    run_dir: Path, warn: Callable[[str], None] = lambda _: None, kind: str = ""
) -> Iterator[Checkpoint]:
    """The checkpoints whose manifests are intact, newest first."""
    for folder in folders(run_dir, kind):
        try:
            checkpoint = Checkpoint(folder)
        except DamagedError as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            yield checkpoint


def best_first(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Checkpoints by the first one's `training.best_by`. Equals keep their order."""
    best_by = checkpoints[0].config.training.best_by if checkpoints else ""
    return sorted(checkpoints, key=lambda each: rank(each.progress, best_by), reverse=True)


def with_state(
    checkpoints: Iterator[Checkpoint] | Sequence[Checkpoint], warn: Callable[[str], None]
) -> Iterator[tuple[Checkpoint, Tensors]]:
    """Those of `checkpoints` whose tensors are intact, each with them."""
    for checkpoint in checkpoints:
        try:
            state = checkpoint.state()
        except DamagedError as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            yield checkpoint, state


def none_usable(run_dir: Path) -> CheckpointError:
    """The error for a run with no intact checkpoint."""
    return CheckpointError(f"{run_dir} holds no intact checkpoint")
