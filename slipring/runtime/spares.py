"""Processes forked from the command once it has imported torch, to become its first workers.

They save a learner and a server the seconds of that import. A fork is safe only before a process
has threads, a GPU or an environment, which is not known of a program that calls `launch`.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
from collections.abc import Callable, Iterator
from multiprocessing import context, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess
from typing import Any

from slipring.ipc.linux import STOP_SIGNALS

# How long an idle OpenMP thread spins before it sleeps: past the gaps within an update, and far
# short of the default's milliseconds, which a waiting thread would take from a collector.
SPIN_COUNT = 10_000

_waiting: list[tuple[BaseProcess, socket.socket]] = []
# In a spare: the descriptors that it was sent.
_received: list[int] = []


def openmp_variables() -> dict[str, str]:
    """What a worker's OpenMP must find when torch is imported."""
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", str(SPIN_COUNT))}


@contextlib.contextmanager
def holding_signals() -> Iterator[None]:
    """A child that is started meanwhile holds the stop signals until it is ready for them."""
    # Starting the tracker lets signals through again, so that comes first.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def forked(count: int) -> Iterator[None]:
    """Keep so many spares for `employ`. Those that are left end with the context."""
    try:
        for _ in range(count):
            ours, theirs = socket.socketpair()
            process = multiprocessing.get_context("fork").Process(target=_wait, args=(theirs,))
            with holding_signals(), theirs:
                _waiting.append((process, ours))
                process.start()
        yield
    finally:
        while _waiting:
            spare, channel = _waiting.pop()
            channel.close()
            if spare.is_alive():
                spare.kill()
                spare.join()


def employ(name: str, target: Callable[..., None], args: tuple[Any, ...]) -> BaseProcess | None:
    """The spare that now makes this call, with this process's variables. None if there is none."""
    if not _waiting or not _waiting[-1][0].is_alive():
        return None
    context.set_spawning_popen(sender := _Descriptors())  # type: ignore[arg-type]
    try:
        call = bytes(reduction.ForkingPickler.dumps((target, args)))
        letter = pickle.dumps((spawn.get_preparation_data(name), dict(os.environ), call))
    finally:
        context.set_spawning_popen(None)
    process, channel = _waiting.pop()
    # If it has died since, the supervisor sees that.
    with channel, contextlib.suppress(ConnectionError):
        for fd in sender.fds:
            socket.send_fds(channel, [b"f"], [fd])
        channel.sendall(b"." + letter)
    return process


class _Descriptors:
    """What `multiprocessing` asks to pass descriptors on, while it pickles for a new process."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    class DupFd(int):
        def detach(self) -> int:
            return _received[self]


def _wait(channel: socket.socket) -> None:
    # Or the launcher's death would not close them.
    while _waiting:
        _waiting.pop()[1].close()
    with channel, channel.makefile("rb") as stream:
        while fds := socket.recv_fds(channel, 1, 1)[1]:
            _received.extend(fds)
        letter = stream.read()
    if letter:
        preparation, variables, call = pickle.loads(letter)
        os.environ.clear()
        os.environ.update(variables)
        spawn.prepare(preparation)
        target, args = pickle.loads(call)
        target(*args)
