"""Uses fewer threads for the update while other programs compete for the cores."""

from collections.abc import Callable

# Seconds of updating that make one measurement, and measurements between two trials.
WINDOW_S = 0.2
WINDOWS_BETWEEN_TRIALS = 20
# Threads that run for less than this share of an update are waiting for a core.
STARVED = 0.75


class ThreadTuner:
    """Every barrier waits for the slowest thread, so two on a busy machine can be slower than one.

    When the threads starve it tries half as many, and when it has fewer than `most` it tries twice
    as many, for one window. The faster count stays. On a quiet machine it tries nothing.
    """

    def __init__(self, most: int, apply: Callable[[int], None]) -> None:
        self.threads, self._most, self._apply = most, most, apply
        self._seconds = self._cpu_seconds = 0.0
        self._updates, self._rest = 0, 1
        # During a trial: the count before it, and that count's seconds for an update.
        self._rival: tuple[int, float] | None = None

    def observe(self, seconds: float, cpu_seconds: float) -> None:
        """Take the wall-clock and processor time of one update."""
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        self._updates += 1
        if self._seconds >= WINDOW_S:
            starved = self._cpu_seconds < STARVED * self.threads * self._seconds
            self._decide(self._seconds / self._updates, starved)
            self._seconds, self._cpu_seconds, self._updates = 0.0, 0.0, 0

    def _decide(self, pace: float, starved: bool) -> None:
        if self._rival is not None:
            (threads, rival_pace), self._rival = self._rival, None
            self._rest = WINDOWS_BETWEEN_TRIALS
            if rival_pace < pace:
                self._use(threads)
        elif self._rest:
            self._rest -= 1
        else:
            fewer = starved and self.threads > 1
            candidate = self.threads // 2 if fewer else min(self._most, 2 * self.threads)
            if candidate != self.threads:
                self._rival = (self.threads, pace)
                self._use(candidate)

    def _use(self, threads: int) -> None:
        self.threads = threads
        self._apply(threads)
