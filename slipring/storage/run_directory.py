"""A run's folder: claiming it, and the JSON files in it."""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slipring.configs import Config, ConfigError
from slipring.health.files import FORMAT_VERSION
from slipring.ipc.linux import pin_path
from slipring.storage.checkpoints import folders, sync

_KEY = "training.run_dir"


class RunDirectory:
    """The folder of a live run.

    Held by one launch at a time, through a lock that dies with its process. `path` leads to the
    folder through a descriptor of this process, whatever it is renamed to.
    """

    def __init__(self, config: Config, *, resume: bool) -> None:
        if resume and config.training.run_dir is None:
            raise ConfigError(_KEY, "must name the run to resume")
        with contextlib.ExitStack() as self._held:
            try:
                self._name = _create(config)
                self._handle = pin_path(str(self._name))
                self._held.callback(self._handle.close)
                self.path = Path(f"/proc/{os.getpid()}/fd/{self._handle.fd}")
                self._lock()
            except BlockingIOError:
                raise ConfigError(_KEY, f"another run is using {self._name}") from None
            except OSError as error:
                cause = f"cannot use {config.training.run_dir or 'runs'}: {error.strerror}"
                raise ConfigError(_KEY, cause) from None
            self._claim(resume)
            held = self._held.pop_all()
        self._held = held

    @property
    def name(self) -> Path:
        """Where the folder is now."""
        with contextlib.suppress(OSError):
            if self._name.samefile(self.path):
                return self._name
        if not self._is_deleted():
            self._name = self.path.readlink()
        return self._name

    def in_words(self, text: str) -> str:
        """`text` with the folder's name in place of `path`."""
        return text.replace(str(self.path), str(self.name))

    def _is_deleted(self) -> bool:
        return os.fstat(self._handle.fd).st_nlink == 0

    def _lock(self) -> None:
        lock = self._held.enter_context((self.path / ".lock").open("ab"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def repair(self) -> bool:
        """Make the folder again if it was deleted, unless another has its name. True if so."""
        if deleted := self._is_deleted():
            self._name.mkdir(parents=True)
            fresh = pin_path(str(self._name))
            os.dup2(fresh.fd, self._handle.fd, inheritable=False)
            self._lock()
        if deleted or not (self.path / "logs").exists():
            self._write_description()
        return deleted

    def _claim(self, resume: bool) -> None:
        ours = ("run_config.json", "metrics.jsonl", "summary.json", "health.json")
        if not resume and (folders(self.path) or any((self.path / n).exists() for n in ours)):
            raise ConfigError(
                _KEY, f"{self.name} already holds a run; continue it with --resume, or pick another"
            )
        # How many launches came before, which keeps their seeds apart from this one's.
        # Where that is not known, any number will do that no earlier launch had.
        self.launch = int(time.time()) % 2**30 if folders(self.path) else 0
        if (path := self.path / "run_config.json").exists():
            try:
                described = json.loads(path.read_bytes())
                version, self.launch = described["format_version"], described["launch"] + 1
            except (ValueError, KeyError, TypeError):
                if not folders(self.path):
                    raise ConfigError(
                        _KEY, f"{self.name / path.name} is damaged or not Slipring's"
                    ) from None
                version = FORMAT_VERSION
            if version > FORMAT_VERSION:
                raise ConfigError(_KEY, f"{self.name} is from a newer Slipring; upgrade this one")

    def begin(self, description: dict[str, Any], files: Mapping[str, bytes]) -> None:
        self._description, self._files = {"launch": self.launch, **description}, files
        try:
            self._write_description()
        except OSError as error:
            raise ConfigError(_KEY, f"cannot write to {self.name}: {error.strerror}") from None
        # It would say that this run has ended.
        (self.path / "summary.json").unlink(missing_ok=True)

    def _write_description(self) -> None:
        (self.path / "logs").mkdir(exist_ok=True)
        for name, content in self._files.items():
            self._replace(name, content, durable=True)
        self.write("run_config.json", self._description, durable=True)

    def keep(self, name: str, content: bytes) -> None:
        """Replace a file that a resume needs, and that comes back if the folder is deleted."""
        self._files = {**self._files, name: content}
        self._replace(name, content, durable=True)

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def write(self, name: str, content: dict[str, Any], *, durable: bool = False) -> None:
        """Replace a JSON file, so that a reader sees the old one or the new one, whole."""
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, default=str)
        self._replace(name, text.encode(), durable=durable)

    def _replace(self, name: str, content: bytes, *, durable: bool) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_bytes(content)
        if durable:
            sync(draft)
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
        self._held.close()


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
