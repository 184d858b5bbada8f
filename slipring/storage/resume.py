"""Whether a config still fits the checkpoint that it would continue."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slipring.configs import Config, ConfigError
from slipring.configs.schema import KEYS
from slipring.configs.stored import as_json
from slipring.configs.tree import dotted_values
from slipring.storage import checkpoints


def newest_checkpoint(run_dir: Path) -> checkpoints.Checkpoint | None:
    """What a resume would continue. Raises `ConfigError` if there are only unusable ones."""
    try:
        checkpoint = next(checkpoints.readable(run_dir), None)
        if checkpoint is None and checkpoints.folders(run_dir):
            raise checkpoints.none_usable(run_dir)
    except (checkpoints.CheckpointError, OSError) as error:
        raise ConfigError("training.run_dir", str(error)) from None
    return checkpoint


def resumed_checkpoint(config: Config, *, resume: bool) -> checkpoints.Checkpoint | None:
    """The checkpoint that a launch continues, if there is one."""
    if not resume or config.training.run_dir is None:
        return None
    return newest_checkpoint(Path(config.training.run_dir).expanduser())


def check_fits(stored: Mapping[str, Any], run_dir: Path) -> None:
    """Check that a plan's `stored` description can continue the run's checkpoint.

    Raises `ConfigError`, naming the first difference and listing the rest.
    """
    if (checkpoint := newest_checkpoint(run_dir)) is None:
        return
    now = json.loads(json.dumps(stored, default=str))
    ours, theirs = dotted_values(now["config"]), dotted_values(as_json(checkpoint.config))
    changes = {
        key: f"is {json.dumps(ours[key])}, but the checkpoint has {json.dumps(value)}"
        for key, value in theirs.items()
        if not KEYS[key].metadata["resumable"]
        and json.dumps(ours[key], sort_keys=True) != json.dumps(value, sort_keys=True)
    }
    if changes:
        (key, cause), *others = changes.items()
        raise ConfigError(key, "; ".join([cause, *(" ".join(other) for other in others)]))
    new, old = ([f["name"] for f in s["schema"]["fields"]] for s in (now, checkpoint.manifest))
    if new != old:
        differing = ", ".join(sorted({*new} ^ {*old})) or "their order"
        raise ConfigError("algo", f"its rows would differ from the checkpoint's in {differing}")
    for part, what in (("schema", "observation or action shapes"), ("actions", "bounds")):
        if now[part] != checkpoint.manifest[part]:
            raise ConfigError(
                "env",
                f"its {what} have changed: {json.dumps(now[part])}, but the checkpoint has "
                f"{json.dumps(checkpoint.manifest[part])}",
            )
