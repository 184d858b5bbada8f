"""What a spawned process does, from its first line to its exit."""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.util import Finalize
from pathlib import Path

from slipring.ipc.control import Outbox
from slipring.ipc.linux import STOP_SIGNALS, Descriptor, die_with, keep_freed_memory
from slipring.runtime.worker import Job, WorkerLoop, drive

# Makes a child write its Python stacks to its log, and then ends it.
DUMP_SIGNAL = signal.SIGUSR2


class GcPause:
    """An argument that stops the garbage collector when it is unpickled.

    The arguments after it import torch, which takes a fifth less time that way.
    """

    def __reduce__(self) -> tuple[object, ...]:
        return gc.disable, ()


def main(_: object, jobs: Sequence[Job], address: Descriptor, epoch: int, log: Path | None) -> None:
    """Run the first job on the main thread, and any others on threads beside it."""
    gc.freeze()
    gc.enable()
    parent = multiprocessing.parent_process()
    assert parent is not None
    die_with(parent.sentinel)
    # Stopping is the supervisor's to order, so that every row is saved first. A handler and not
    # SIG_IGN, which programs started by an environment would inherit.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=_restore_termination)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # With no log to be had, its output goes where the launcher's does.
    with contextlib.suppress(OSError), (log or Path("/dev/stderr")).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.stdout = sys.stderr
    faulthandler.enable()
    faulthandler.register(DUMP_SIGNAL, chain=True)
    keep_freed_memory()

    # Workers are built one at a time, and before any runs: capturing a CUDA graph needs that.
    shared = (address, epoch, threading.Lock(), threading.Barrier(len(jobs)))
    threads = [threading.Thread(target=_run, args=(job, *shared)) for job in jobs[1:]]
    for thread in threads:
        thread.start()
    _run(jobs[0], *shared)
    for thread in threads:
        thread.join()
    if jobs[0].role in ("learner", "inference"):
        # Unloading torch takes half a second. Only environments and Ray have exit handlers.
        # This comes after multiprocessing's own, which release the semaphore of Inductor's tqdm.
        Finalize(None, os._exit, (0,), exitpriority=-1000)


def _restore_termination() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _logging_information(job: Job) -> Iterator[None]:
    """Show an environment's `logger.info`, unless it sets logging up itself while it is built."""
    if wanted := job.role in ("collector", "evaluator"):
        logging.root.setLevel(logging.INFO)
        logging.lastResort = logging.StreamHandler()
    yield
    if wanted:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")


def _run(
    job: Job, address: Descriptor, epoch: int, turn: threading.Lock, built: threading.Barrier
) -> None:
    outbox = Outbox(address, job.name, epoch)
    try:
        if torch := sys.modules.get("torch"):
            # Asking first settles this thread's count, which would else follow another thread's.
            torch.get_num_threads()
            torch.set_num_threads(job.threads)
        with turn, _logging_information(job):
            loop = WorkerLoop(job, outbox)
        built.wait()
        drive(loop, job.bell)
    except BaseException as error:
        job.report_failure(outbox, error)
        outbox.close()
        try:
            traceback.print_exc()
        finally:
            os._exit(1)
    outbox.close()
