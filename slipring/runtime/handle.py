"""A run that goes on beside the script that started it."""

import dataclasses
import json
import os
import queue
import signal
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from slipring.configs import Config
from slipring.configs.loader import Overrides, Source, blame
from slipring.runtime.launch import Launch, RunFailed
from slipring.storage.run_config import load_run_config

# A start changes what the whole process passes on to its children, so starts take turns.
_starting = threading.Lock()
_live: set["Run"] = set()
# A forked child has none of their threads to wait for.
os.register_at_fork(after_in_child=_live.clear)


def start(config: Source, overrides: Overrides = (), *, resume: bool = False) -> "Run":
    """Begin a run as `launch` does, and return its handle once its processes are started.

    Raises `ConfigError` before anything starts.
    """
    with blame(config, overrides):
        loaded = load_run_config(config, overrides, resume=resume)
        if loaded.training.mode == "serial":
            # It gives the same weights, and leaves this process's generators to the script.
            training = dataclasses.replace(loaded.training, mode="deterministic")
            loaded = dataclasses.replace(loaded, training=training)
        return Run(loaded, resume=resume)


class Run:
    """The handle of a run, which a thread supervises.

    Iterating gives each line of its metrics, until it ends. Leaving a `with` block waits for that
    end, or after an exception stops the run first.
    """

    def __init__(self, config: Config, *, resume: bool) -> None:
        self._summary: dict[str, Any] | None = None
        self._error: BaseException | None = None
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._started, self._ended = threading.Event(), threading.Event()
        with _starting:
            self._launch = Launch(config, resume=resume, background=True, on_line=self._hear)
            self.run_dir: Path = self._launch.run_dir.name
            _live.add(self)
            threading.Thread(target=self._supervise, name="slipring supervisor").start()
            try:
                _save_on_termination()
                self._started.wait()
            except BaseException:
                self.stop()
                raise

    def _hear(self, line: dict[str, Any]) -> None:
        self._lines.put(json.dumps(line))

    def _supervise(self) -> None:
        try:
            self._summary = self._launch.run(self._started.set)
        except BaseException as error:
            self._error = error
        finally:
            _live.discard(self)
            self._started.set()
            self._ended.set()
            self._lines.put(None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while (line := self._lines.get()) is not None:
            yield json.loads(line)
        self._lines.put(None)
        self.wait()

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `summary.json` holds; None until the run has ended."""
        return self._summary

    def set_env(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Set parameters of every training environment, from its next step and for good.

        A name with dots goes in `values`. Once the run has ended, this changes nothing.
        """
        self._launch.parameters.set({**(values or {}), **named})

    def stop(self) -> None:
        """Have the run hand over its last rows and save, and wait until it has."""
        self._launch.outcome.stopped = True
        self._ended.wait()

    def wait(self) -> dict[str, Any]:
        """The summary, once the run has ended. Raises `RunFailed` if it failed."""
        self._ended.wait()
        if self._summary is None:
            assert self._error is not None
            raise self._error
        if self._summary["error"]:
            raise RunFailed(self._summary)
        return self._summary

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.wait()
        finally:
            self.stop()


def _save_on_termination() -> None:
    """Where these would end the process at once, let every run save first."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _terminate)


def _terminate(number: int, _: Any) -> None:
    for run in (runs := list(_live)):
        run._launch.outcome.signal = number
    for run in runs:
        run.stop()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
