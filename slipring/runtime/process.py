"""One child process, as the supervisor holds it."""

import contextlib
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil
import torch.multiprocessing

from slipring.ipc.linux import Descriptor
from slipring.runtime import child, spares
from slipring.runtime.worker import Job

# How long a hung process may take to write its stacks. On a busy machine it must wait for a core.
DUMP_S = 2.0
# A spawn changes this process's variables for a moment, and several runs may share the process.
_spawning = threading.Lock()


class Process:
    """A process that runs `jobs`, in a process group of its own."""

    def __init__(
        self, jobs: Sequence[Job], address: Descriptor, epoch: int, log: Path | None
    ) -> None:
        name, args = jobs[0].name, (child.GcPause(), jobs, address, epoch, log)
        variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(jobs[0].threads))
        variables |= {"OPENBLAS_NUM_THREADS": "1"} | spares.openmp_variables()
        with _spawning, _inherited(variables), _without_main(), _keeping_start_method():
            # An environment gets a new interpreter: some simulators must be imported before torch.
            runs_torch = jobs[0].role in ("learner", "inference")
            spare = spares.employ(name, child.main, args) if runs_torch else None
            # Not a daemon: those cannot have children, and many environments start some.
            context = torch.multiprocessing.get_context("spawn")
            self._process = spare or context.Process(target=child.main, args=args, name=name)
            if spare is None:
                with spares.holding_signals():
                    self._process.start()
        assert self._process.pid is not None
        self.pid, self.sentinel = self._process.pid, self._process.sentinel

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def send(self, number: int) -> None:
        """Signal the process and whatever it has started."""
        # It leads no group until it has started up.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def dump_stacks(self) -> None:
        """Have it write its stacks to its log and exit."""
        if self.exit_code is None:
            os.kill(self.pid, child.DUMP_SIGNAL)
            self._process.join(DUMP_S)

    def end(self) -> None:
        """Kill whatever is left, and wait until it can write to shared memory no more."""
        self.send(signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._process.close()


@contextlib.contextmanager
def _inherited(variables: Mapping[str, str]) -> Iterator[None]:
    """Set what a child needs before it runs any of our code."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _keeping_start_method() -> Iterator[None]:
    """Spawning settles the process's default, after which the user could not choose one."""
    before = torch.multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        torch.multiprocessing.set_start_method(before, force=True)


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """Keep a child from running the user's script again, as a spawned process otherwise does.

    So a script needs no `__main__` guard, and what it imports costs the workers nothing.
    """
    main, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
    # Another thread still finds the script's names there.
    vars(stand_in).update(vars(main), __spec__=None, __file__=None)
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main
