"""How many threads make the update, found by trial, and where they run."""

import os
from collections.abc import Callable

import torch

from slipring.compiling.torch_internals import on_each_thread

# Seconds of updating that make a trial, and between two trials that change nothing.
TRIAL_S = 0.08
REST_S = 3.0


class CorePinning:
    """The affinity of the update's threads.

    On a machine of two cores, gives each of the update's two threads one of them. There a collector
    often holds one core, so the kernel wakes the second thread on the core of the first. Each then
    spins at every barrier while the other waits to run, for up to 20 ms. Larger teams are left to
    the kernel: OpenMP replaces their threads, and the new ones would all inherit one core.
    """

    def __init__(self, *, wanted: bool) -> None:
        self._cores = os.sched_getaffinity(0)
        self._wanted = wanted and len(self._cores) == 2 and torch.backends.openmp.is_available()

    def use(self, threads: int) -> None:
        """Make the calling thread's work run on so many threads."""
        torch.set_num_threads(threads)
        if self._wanted and threads == 2:
            free = list(self._cores)
            on_each_thread(lambda: os.sched_setaffinity(0, [free.pop()]), threads)
        elif self._wanted:
            os.sched_setaffinity(0, self._cores)


class ThreadTuner:
    """A search, by timing, for the fastest number of threads.

    Every barrier waits for the slowest thread, so two can be slower than one. That happens on a
    busy machine, and in spells on an idle virtual one, where nothing but the clock shows it. So it
    tries half and twice as many threads in turn, and goes on in a direction for as long as that is
    faster.
    """

    def __init__(self, most: int, apply: Callable[[int], None]) -> None:
        self.threads, self._most, self._apply = most, most, apply
        self._seconds, self._updates = 0.0, 0
        self._length, self._fewer = 2 * TRIAL_S, True
        # During a trial: the count before it, and that count's seconds for an update.
        self._rival: tuple[int, float] | None = None

    def observe(self, seconds: float) -> None:
        """Take the time of one update."""
        self._seconds += seconds
        self._updates += 1
        if self._seconds >= self._length and self._most > 1:
            self._decide(self._seconds / self._updates)
            self._seconds, self._updates = 0.0, 0

    def _decide(self, pace: float) -> None:
        if self._rival is None:
            self._fewer = self.threads == self._most or (self._fewer and self.threads > 1)
            self._rival, self._length = (self.threads, pace), TRIAL_S
            self._use(self.threads // 2 if self._fewer else min(self._most, 2 * self.threads))
            return
        (threads, rival_pace), self._rival = self._rival, None
        if pace < rival_pace:
            # The old count gets its next chance soon, in case it only had a bad moment.
            self._length = REST_S / 4
        else:
            self._length, self._fewer = REST_S, not self._fewer
            self._use(threads)

    def _use(self, threads: int) -> None:
        self.threads = threads
        self._apply(threads)
