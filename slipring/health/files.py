"""Reading a run directory's reports, from outside the run. Imports no torch."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import psutil

from slipring.health.workers import HOST

FORMAT_VERSION = 3
# A supervisor that has not reported for so long is stalled, or dead if it is on another host.
SILENT_S = 15.0
# So is a run that makes no step and no update for so long.
STUCK_S = 120.0


class NotARunError(ValueError):
    """A folder is not a run directory that this version can read."""


def read_json(run_dir: Path, name: str) -> dict[str, Any] | None:
    """One of a run's JSON files, or None if it is not there."""
    try:
        content = json.loads((run_dir / name).read_bytes())
        version = content["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise NotARunError(f"{run_dir / name} is damaged or not Slipring's") from None
    if version > FORMAT_VERSION:
        raise NotARunError(f"{run_dir} is from a newer Slipring; upgrade this one")
    return content


def describe(run_dir: Path) -> dict[str, Any]:
    """A run's `run_config.json`."""
    if (described := read_json(run_dir, "run_config.json")) is None:
        raise NotARunError(f"{run_dir} is not a run directory: it has no run_config.json")
    return described


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """Every whole line of `metrics.jsonl`."""
    describe(run_dir)
    lines = []
    with contextlib.suppress(FileNotFoundError), (run_dir / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                lines.append(json.loads(line))
    return lines


def step_key(metric: str) -> str:
    """The count of steps that a metric belongs to. An evaluation's result arrives later."""
    return "eval_env_steps" if metric.startswith("eval_") else "env_steps"


def read_status(run_dir: Path) -> dict[str, Any]:
    """`health.json`, with `status`: the summary's, or running, stalled or dead."""
    described = describe(run_dir)
    health = read_json(run_dir, "health.json") or {"time": 0, "processes": []}
    if summary := read_json(run_dir, "summary.json"):
        return health | {key: summary[key] for key in _FROM_SUMMARY}
    # A launch that has yet to report has only written its config.
    began = (run_dir / "run_config.json").stat().st_mtime
    silent = time.time() - max(health["time"], began)
    alive = None
    if (launcher := described.get("launcher")) and launcher["host"] == HOST:
        alive = False
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(launcher["pid"])
            alive = process.status() != psutil.STATUS_ZOMBIE and process.create_time() < began + 2
    if alive is False or (alive is None and silent > SILENT_S):
        return health | {"status": "dead"}
    stuck = health["time"] > began and health.get("seconds_without_progress", 0) > STUCK_S
    return health | {"status": "stalled" if silent > SILENT_S or stuck else "running"}


_FROM_SUMMARY = ("status", "error", "steps_per_second", "updates_per_second")
