"""A run's folder: claiming it, and the JSON files in it."""

import contextlib
import fcntl
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

from slipring.configs import Config, ConfigError
from slipring.health.files import FORMAT_VERSION
from slipring.runtime.checkpoints import folders

_KEY = "training.run_dir"


class RunDirectory:
    """Held by one launch at a time, through a lock that dies with its process."""

    def __init__(self, config: Config, *, resume: bool) -> None:
        if resume and config.training.run_dir is None:
            raise ConfigError(_KEY, "must name the run to resume")
        try:
            self.path = _create(config)
            self._lock = (self.path / ".lock").open("ab")
        except OSError as error:
            raise ConfigError(_KEY, f"cannot use {error.filename}: {error.strerror}") from None
        try:
            self._claim(resume)
        except BaseException:
            self.close()
            raise

    def _claim(self, resume: bool) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(_KEY, f"another run is using {self.path}") from None
        ours = ("run_config.json", "metrics.jsonl", "summary.json", "health.json")
        if not resume and (folders(self.path) or any((self.path / n).exists() for n in ours)):
            raise ConfigError(
                _KEY, f"{self.path} already holds a run; continue it with --resume, or pick another"
            )
        # How many launches came before, which keeps their seeds apart from this one's.
        self.launch = 0
        if (path := self.path / "run_config.json").exists():
            try:
                described = json.loads(path.read_bytes())
                version, self.launch = described["format_version"], described["launch"] + 1
            except (ValueError, KeyError, TypeError):
                raise ConfigError(_KEY, f"{path} is damaged or not Slipring's") from None
            if version > FORMAT_VERSION:
                raise ConfigError(_KEY, f"{self.path} is from a newer Slipring; upgrade this one")

    def begin(self, description: dict[str, Any]) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        self.write("run_config.json", {"launch": self.launch, **description}, durable=True)
        # It would say that this run has ended.
        (self.path / "summary.json").unlink(missing_ok=True)

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def write(self, name: str, content: dict[str, Any], *, durable: bool = False) -> None:
        """Replace a JSON file, so that a reader sees the old one or the new one, whole."""
        draft = self.path / f".{name}.draft"
        with draft.open("w") as file:
            json.dump({"format_version": FORMAT_VERSION, **content}, file, indent=1, default=str)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(self.path / name)

    def append_metrics(self, line: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("ab", buffering=0) as file:
            end, text = file.tell(), json.dumps({"format_version": FORMAT_VERSION, **line}) + "\n"
            if file.write(text.encode()) != len(text):
                file.truncate(end)

    def last_metrics(self) -> dict[str, Any]:
        """The last whole line of `metrics.jsonl`. A torn end, left by a crash, is cut off."""
        last: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("r+b") as f:
            for line in f:
                if not line.endswith(b"\n"):
                    f.truncate(f.tell() - len(line))
                    break
                with contextlib.suppress(ValueError):
                    last = json.loads(line)
        return last

    def close(self) -> None:
        self._lock.close()


def _create(config: Config) -> Path:
    if config.training.run_dir is not None:
        path = Path(os.path.expanduser(config.training.run_dir)).absolute()
        path.mkdir(parents=True, exist_ok=True)
        return path
    task = "".join(c if c.isalnum() else "-" for c in str(config.env.id or config.env.factory))
    stem = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{task[-40:]}").absolute()
    for attempt in itertools.count(1):
        path = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        stem.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
