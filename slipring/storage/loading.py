"""Reading a run's policy and replay. Neither needs the environment."""

import os
import warnings
from pathlib import Path
from typing import Literal

import torch

from slipring.algorithms import make_algorithm
from slipring.algorithms.specs import policy_spec
from slipring.data.observations import nest
from slipring.data.transitions import TransitionBatch
from slipring.policies.policy import Policy
from slipring.storage import checkpoints, recovery

Which = Literal["latest", "best"]


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def open_policy(
    run_dir: str | os.PathLike[str], which: str
) -> tuple[checkpoints.Checkpoint, Policy]:
    """The `latest` or `best` intact checkpoint of a run, and its policy."""
    if which not in ("latest", "best"):
        raise ValueError(f"checkpoint is 'latest' or 'best', got {which!r}")
    path = Path(run_dir).expanduser()
    found = list(checkpoints.readable(path, _warn))
    if which == "best":
        found = [
            *checkpoints.readable(path, _warn, checkpoints.BEST),
            *checkpoints.best_first(found),
        ]
    for chosen, state in checkpoints.with_state(found, _warn):
        algorithm = make_algorithm(chosen.config.algo, chosen.schema.layout, chosen.actions)
        return chosen, Policy(policy_spec(algorithm), algorithm.policy_weights(state))
    raise checkpoints.none_usable(path)


def load_policy(run_dir: str | os.PathLike[str], checkpoint: Which = "latest") -> Policy:
    """The policy of the run's latest checkpoint, or its best: by evaluation, if it had any."""
    return open_policy(run_dir, checkpoint)[1]


def load_replay(run_dir: str | os.PathLike[str]) -> TransitionBatch:
    """Every row of the run's latest replay, oldest first, with raw observations, on the CPU."""
    checkpoint, spans = recovery.newest_rows(Path(run_dir).expanduser(), _warn)
    schema, start = checkpoint.schema, 0
    count = sum(len(span.numbers) for span in spans)
    rows = torch.empty(count, schema.nbytes, dtype=torch.uint8)
    for chunk in checkpoint.rows(spans):
        rows[start : start + len(chunk)] = chunk
        start += len(chunk)
    paths = [leaf.path for leaf in schema.layout.leaves]
    fields = schema.unpack(rows, lambda views: nest(dict(zip(paths, views, strict=True))))
    return TransitionBatch.from_fields({name: value.contiguous() for name, value in fields.items()})
