"""The checkpoint format. Nothing in it is pickled or executed.

    checkpoints/000012/manifest.json      format version, config, layout, counters, checksums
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
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from slipring.configs.schema import Config, build_config, dotted_values
from slipring.data.schema import RowSchema
from slipring.learner.progress import Progress
from slipring.policies.actions import Actions, actions_from_json
from slipring.policies.networks import Tensors

FORMAT_VERSION = 2
CHUNK_BYTES = 2**24
# The folder of `checkpoints/` that the evaluator writes to.
BEST = "best"


class CheckpointError(RuntimeError):
    """A run's checkpoints cannot be used."""


class DamagedError(CheckpointError):
    """One file is missing or fails its checksum."""


@dataclass(frozen=True, kw_only=True)
class Segment:
    """The replay's rows from number `first` on."""

    file: str
    first: int
    count: int
    crc32: int


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        """Reads and verifies the manifest."""
        self.folder = folder
        content = _read(folder / "manifest.json")
        if _read(folder / "manifest.crc32").strip() != b"%d" % zlib.crc32(content):
            raise DamagedError(f"{folder / 'manifest.json'} fails its checksum")
        self.manifest: dict[str, Any] = json.loads(content)
        if (version := self.manifest["format_version"]) > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this Slipring reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        if version == 1:
            _from_version_1(self.manifest)
        self.progress = Progress(**self.manifest["progress"])
        self.schema = RowSchema.from_json(self.manifest["schema"])
        self.segments = [Segment(**segment) for segment in self.manifest["replay"]["segments"]]
        # The replay held the rows numbered in this range.
        self.held = range(self.manifest["replay"]["first"], self.manifest["replay"]["written"])

    @property
    def config(self) -> Config:
        """Keys that came after it was saved have their defaults."""
        return build_config(dotted_values(self.manifest["config"]))

    @property
    def actions(self) -> Actions:
        return actions_from_json(self.manifest["actions"])

    def state(self) -> Tensors:
        path = self.folder / "state.safetensors"
        content = _read(path)
        if zlib.crc32(content) != self.manifest["state_crc32"]:
            raise DamagedError(f"{path} fails its checksum")
        return safetensors.torch.load(content)

    def path_of(self, segment: Segment) -> Path:
        return self.folder.parent / "replay" / Path(segment.file).name

    def is_intact(self, segment: Segment) -> bool:
        crc = 0
        try:
            with self.path_of(segment).open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    crc = zlib.crc32(chunk, crc)
        except FileNotFoundError:
            return False
        return crc == segment.crc32

    def held_in(self, segment: Segment) -> range:
        return range(max(segment.first, self.held.start), segment.first + segment.count)

    def rows(self, segments: Sequence[Segment]) -> Iterator[torch.Tensor]:
        """The held rows of `segments`, oldest first, in chunks of `[N, bytes]`."""
        width = self.schema.nbytes
        stride = max(1, CHUNK_BYTES // width)
        for segment in segments:
            held = self.held_in(segment)
            for start in held[::stride]:
                count, offset = min(stride, held.stop - start), (start - segment.first) * width
                values = np.fromfile(self.path_of(segment), np.uint8, count * width, offset=offset)
                yield torch.from_numpy(values).view(count, width)


def _from_version_1(manifest: dict[str, Any]) -> None:
    """It had only SAC, Box spaces and flat inputs. Its tensors and rows need no change."""
    manifest["actions"], manifest["components"] = manifest.pop("action_bounds"), False
    manifest["config"]["algo"]["encoder"] = "flat"
    manifest["schema"]["heads"], manifest["schema"]["layout"]["offers"] = 1, []
    for leaf in manifest["schema"]["layout"]["leaves"]:
        leaf["classes"] = []


def next_name(root: Path) -> str:
    return f"{max((int(folder.name) for folder in _numbered(root)), default=0) + 1:06}"


def commit(
    folder: Path,
    stored: dict[str, Any],
    progress: Progress,
    state: Tensors,
    held: range = range(0),
    segments: Sequence[Segment] = (),
) -> None:
    """Write a checkpoint whose `segments` are on disk already."""
    content, listed = safetensors.torch.save(state), [asdict(segment) for segment in segments]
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
        "manifest.crc32": b"%d\n" % zlib.crc32(text),
    }
    draft.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (draft / name).write_bytes(data)
    sync(*draft.iterdir(), draft)
    draft.rename(folder)
    sync(folder.parent, folder.parent.parent)


def keep_only(root: Path, kept: Collection[Path]) -> None:
    for folder in _numbered(root):
        if folder not in kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under a number.
            shutil.rmtree(root / "draft", ignore_errors=True)
            folder.rename(root / "draft")
    shutil.rmtree(root / "draft", ignore_errors=True)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing") from None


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
    """By mean return; of equals, the earlier in `checkpoints`."""
    return sorted(
        checkpoints, key=lambda c: (not c.progress.returns, -(c.progress.mean_return or 0))
    )


def with_state(
    checkpoints: Iterator[Checkpoint] | Sequence[Checkpoint], warn: Callable[[str], None]
) -> Iterator[tuple[Checkpoint, Tensors]]:
    for checkpoint in checkpoints:
        try:
            state = checkpoint.state()
        except DamagedError as error:
            warn(f"{error}; trying the checkpoint before it")
        else:
            yield checkpoint, state


def none_usable(run_dir: Path) -> CheckpointError:
    return CheckpointError(f"{run_dir} holds no intact checkpoint")


def newest_usable(
    run_dir: Path, warn: Callable[[str], None]
) -> tuple[Checkpoint, Tensors, list[Segment]]:
    """The newest whole checkpoint, its state and its segments.

    A damaged segment that every checkpoint shares leaves none whole. Then the newest one's
    intact segments are better than nothing.
    """
    salvage = None
    for checkpoint, state in with_state(readable(run_dir, warn), warn):
        damaged = [segment for segment in checkpoint.segments if not checkpoint.is_intact(segment)]
        intact = [segment for segment in checkpoint.segments if segment not in damaged]
        if not damaged:
            return checkpoint, state, intact
        warn(f"{checkpoint.path_of(damaged[0])} is damaged; trying the checkpoint before it")
        salvage = salvage or (checkpoint, state, intact)
    if salvage is None:
        raise none_usable(run_dir)
    warn(f"no checkpoint is whole; using {salvage[0].folder} without its damaged rows")
    return salvage
