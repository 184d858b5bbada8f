"""The processes that a run has started, however they have detached themselves since.

An environment's helper may leave its process group, clear its variables and lose its parent. It
still inherits its limits, so each tree carries a mark in one that Linux no longer enforces.

Run as a script, this is the janitor that ends the tree when the launcher is killed. So it imports
only the standard library.
"""

import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

_RLIMIT_LOCKS = 10
# The marks of one tree.
_SPAN = 2**24
_WATCH_S = 0.2


class ProcessTree:
    """All the processes that a run has started, directly or not."""

    def __init__(self) -> None:
        self._first = random.SystemRandom().randrange(1, 2**36) * _SPAN
        self._marks = itertools.count(self._first + 1)
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(self._first)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def adopt(self, pid: int) -> int:
        """Mark a process and all that it will start. Returns the mark, for `end`."""
        mark = next(self._marks)
        with contextlib.suppress(ProcessLookupError):
            _set_mark(pid, mark)
        return mark

    @contextlib.contextmanager
    def adopting_children(self) -> Iterator[None]:
        """Mark whatever this process starts meanwhile."""
        before = resource.getrlimit(_RLIMIT_LOCKS)[0]
        _set_mark(os.getpid(), self._first)
        try:
            yield
        finally:
            _set_mark(os.getpid(), before)

    def end(self, mark: int) -> None:
        _kill(range(mark, mark + 1))

    def close(self) -> None:
        _kill(range(self._first, self._first + _SPAN))
        self._janitor.kill()
        self._janitor.wait()


def _set_mark(pid: int, mark: int) -> None:
    resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))


def _kill(marks: range) -> None:
    """Until a pass finds no more, since one may start another meanwhile."""
    killed, count = {os.getpid()}, 0
    while len(killed) > count:
        count = len(killed)
        for pid in {int(name) for name in os.listdir("/proc") if name.isdecimal()} - killed:
            with contextlib.suppress(OSError):
                if resource.prlimit(pid, _RLIMIT_LOCKS)[0] in marks:
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    launcher, first = map(int, sys.argv[1:])
    while os.getppid() == launcher:
        time.sleep(_WATCH_S)
    _kill(range(first, first + _SPAN))
