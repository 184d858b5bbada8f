"""How many threads make the update, found by trial, and where they run."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from slipring.compiling.side_thread import SideThread
from slipring.compiling.torch_internals import on_each_thread

# Seconds of updating that make a trial, and the most between two trials.
TRIAL_S = 0.08
REST_S = 3.0


class Teams(NamedTuple):
    """The OpenMP teams that make an update. Two take a piece of it each."""

    number: int
    size: int

    @property
    def threads(self) -> int:
        return self.number * self.size


def team_choices(threads: int, *, split: float) -> list[Teams]:
    """The ways to use up to so many threads, the likely fastest first.

    `split` is the share of the steps that have two pieces. A second team idles through the others.
    """
    sizes = [threads >> halvings for halvings in range(threads.bit_length())]
    one, two = [Teams(1, size) for size in sizes], [Teams(2, size) for size in sizes[1:] if split]
    return two + one if split == 1 else one + two


class UpdateThreads:
    """The threads that make the update, and their affinity.

    On a machine of two cores, two threads are given one each. There a collector often holds one
    core, so the kernel wakes the second thread on the core of the first. The two then take turns,
    or spin at every barrier for up to 20 ms. Larger teams are left to the kernel: OpenMP replaces
    their threads, and the new ones would all inherit one core.
    """

    def __init__(self, side: SideThread, *, pin: bool) -> None:
        self._side, self._cores = side, os.sched_getaffinity(0)
        self._pin = pin and len(self._cores) == 2 and torch.backends.openmp.is_available()

    def use(self, teams: Teams) -> None:
        """Make the calling thread's updates run on these."""
        free = list(self._cores)

        def start_team() -> None:
            # Asking first settles this thread's count, which would else follow another thread's.
            torch.get_num_threads()
            torch.set_num_threads(teams.size)
            if self._pin and teams.threads == 2:
                on_each_thread(lambda: os.sched_setaffinity(0, [free.pop()]), teams.size)
            elif self._pin:
                os.sched_setaffinity(0, self._cores)

        start_team()
        self._side.in_use = teams.number == 2
        if self._side.in_use:
            self._side.prepare(start_team)


class ThreadTuner:
    """A search, by timing, for the fastest teams.

    Every barrier waits for the slowest thread, so two can be slower than one. That happens on a
    busy machine, and in spells on an idle virtual one, where nothing but the clock shows it. So it
    tries the choices with about half to twice as many threads in turn, and keeps a faster one.
    """

    def __init__(self, choices: list[Teams], apply: Callable[[Teams], None]) -> None:
        """Applies the first choice."""
        # In the order of their next trials.
        self.teams, *self._others = choices
        self._apply, self._seconds, self._updates = apply, 0.0, 0
        self._length = self._rest = 2 * TRIAL_S
        # During a trial: the seconds for an update with the teams before it.
        self._to_beat: float | None = None
        apply(self.teams)

    def observe(self, seconds: float) -> None:
        """Take the time of one update."""
        self._seconds += seconds
        self._updates += 1
        if self._seconds >= self._length and self._others:
            self._decide(self._seconds / self._updates)
            self._seconds, self._updates = 0.0, 0

    def _decide(self, pace: float) -> None:
        if self._to_beat is None:
            self._to_beat, self._length, now = pace, TRIAL_S, self.teams.threads
            self._change_to(next(t for t in self._others if 1 / 3 <= t.threads / now <= 3))
            return
        if pace < self._to_beat:
            # The others get their next chance soon, in case they only had a bad moment.
            self._rest = REST_S / 8
        else:
            self._rest = min(REST_S, 3 * self._rest)
            self._change_to(self._others[-1])
        self._to_beat, self._length = None, self._rest

    def _change_to(self, teams: Teams) -> None:
        self._others.remove(teams)
        self._others.append(self.teams)
        self.teams = teams
        self._apply(teams)
