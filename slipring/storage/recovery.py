"""The most that a run's checkpoints still hold, whichever of their files are damaged."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from slipring.data.progress import Progress
from slipring.data.tensors import Tensors
from slipring.storage import checkpoints
from slipring.storage.checkpoints import Checkpoint
from slipring.storage.segments import Span

Warn = Callable[[str], None]


def newest_rows(run_dir: Path, warn: Warn) -> tuple[Checkpoint, list[Span]]:
    """The newest checkpoint that has a manifest, and those of its rows that are intact."""
    if (newest := next(checkpoints.readable(run_dir, warn), None)) is None:
        raise checkpoints.none_usable(run_dir)
    spans = [span for segment in newest.segments for span in newest.intact(segment)]
    if lost := len(newest.held) - sum(len(span.numbers) for span in spans):
        warn(
            f"{lost:,} of the {len(newest.held):,} rows in {newest.folder.parent / 'replay'} are "
            "damaged or missing, and are left out"
        )
    return newest, spans


def newest_state(run_dir: Path, rows: Checkpoint, warn: Warn) -> tuple[Tensors, Progress]:
    """The newest intact weights, to go on with beside the replay of `rows`.

    If they are older than it, the updates in between are due again.
    """
    for checkpoint, state in checkpoints.with_state(checkpoints.readable(run_dir), warn):
        warn(f"Resuming from checkpoint {checkpoint.folder.name}.")
        if checkpoint.folder == rows.folder:
            return state, rows.progress
        warn(f"Its updates since are made again, on the replay of {rows.folder.name}.")
        done = {k: getattr(checkpoint.progress, k) for k in ("updates", "updates_skipped")}
        # Its priorities are those of other rows.
        state.pop("replay.highest", None)
        return state, dataclasses.replace(rows.progress, complete=False, **done)
    raise checkpoints.none_usable(run_dir)
