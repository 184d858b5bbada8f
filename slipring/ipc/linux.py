"""Everything that only Linux has: nameless memory, eventfd, cgroups, death with the parent."""

import contextlib
import ctypes
import fcntl
import math
import os
import select
import signal
import weakref
from multiprocessing import reduction
from pathlib import Path
from typing import Any

# The signals on which a run drains, saves and ends.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Descriptor:
    """A file descriptor that a spawned child inherits when it is pickled for one."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self.fd),)


def _inherit(duplicate: Any) -> Descriptor:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return Descriptor(fd)


def nameless_memory() -> Descriptor:
    """Shared memory that has no path to leak, and that the size of /dev/shm does not limit."""
    # From the C library: conda builds Python against one so old that `os` lacks the call.
    close_on_exec = 1
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"slipring", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return Descriptor(fd)


def pin_path(path: str) -> Descriptor:
    """A handle that keeps `path` reachable, as `pinned_path`, after it is deleted."""
    return Descriptor(os.open(path, os.O_PATH))


def pinned_path(handle: Descriptor) -> str:
    return f"/proc/self/fd/{handle.fd}"


class Doorbell:
    """A wake-up signal for one process.

    It carries no data, so a lost peer or an extra ring does no harm.
    """

    def __init__(self) -> None:
        self.descriptor = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))

    def ring(self) -> None:
        os.eventfd_write(self.descriptor.fd, 1)

    def wait(self, seconds: float) -> None:
        """Sleep until a ring, or for `seconds`. A ring since the last wait returns at once."""
        poller = select.poll()
        poller.register(self.descriptor.fd, select.POLLIN)
        if poller.poll(seconds * 1000):
            os.eventfd_read(self.descriptor.fd)


def die_with(sentinel: int) -> None:
    """Lead a new process group, which the kernel kills once the pipe `sentinel` is closed.

    A watching thread would not do: it cannot run while the process is stopped or stuck in C.
    PR_SET_PDEATHSIG would spare the processes that an environment has started.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sentinel, fcntl.F_SETFL, fcntl.fcntl(sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    poller = select.poll()
    poller.register(sentinel, select.POLLIN)
    if poller.poll(0):
        os.killpg(0, signal.SIGKILL)


def keep_freed_memory() -> None:
    """Stop glibc from returning each update's temporaries to the kernel, only to fault them in."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)


def processor_identity() -> str:
    """The model and the instruction sets: native code built here runs where these are equal."""
    wanted = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part", "isa")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return "\n".join(sorted({line for line in lines if line.startswith(wanted)}))


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that affinity and any cgroup CPU quota leave to this process."""
    quotas = _cgroup_values(root, "", "cpu.max")
    quotas += _cgroup_values(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = [max(1, int(quota) // int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *shares])


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of physical memory, or a cgroup's limit where that is lower."""
    limits = _cgroup_values(root, "", "memory.max")
    limits += _cgroup_values(root, "memory", "memory.limit_in_bytes")
    physical = math.prod(map(os.sysconf, ("SC_PAGE_SIZE", "SC_PHYS_PAGES")))
    return min([physical, *(int(limit) for (limit,) in limits if limit.isdigit())])


def _cgroup_values(root: Path, controller: str, *files: str) -> list[list[str]]:
    """The words of `files` in this process's cgroup and each above it. "" is cgroup v2."""
    found = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            group = Path(own.lstrip("/"))
            for level in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / controller / level
                with contextlib.suppress(OSError):
                    found.append([w for name in files for w in (folder / name).read_text().split()])
    return found
