"""When a silent process counts as hung, and when a failed one gets another life."""

import math
from collections import deque
from dataclasses import dataclass, field

# Restarts within this many seconds count against `training.max_restarts`.
WINDOW_S = 600.0
# A process that a signal has stopped is not slow: it is not running at all.
STOPPED_S = 1.5

# For other roles it is a minute. A thread gets longer than a process: its learner goes with it. An
# environment may be slow for reasons of its own, and a false kill costs more than a late one.
_LEAST_PATIENCE_S = {
    "collector": 300.0,
    "evaluator": 300.0,
    "inference": 2.5,
    "thread": 10.0,
    "node": 30.0,
}
_UNLIMITED = ("starting", "compiling")
# A save reports as it gets on, but flushing to a slow disk is one call.
_SAVING_S = 600.0
# Simulators compile kernels in their first step, and recorders finish files as they close.
_GRACE_S = {"first step": 600.0, "closing": 30.0, "ended": 30.0}


@dataclass(kw_only=True)
class RestartPolicy:
    """The time-outs and restart budget of one process, through all its lives."""

    max_restarts: int
    hang_timeout_s: float | str
    _failures: deque[tuple[float, str]] = field(default_factory=deque)
    _hangs: deque[float] = field(default_factory=deque)

    def patience(self, role: str, state: str, slowest_step_s: float, now: float) -> float:
        """The seconds of silence after which a worker in `state` is hung."""
        if state in _UNLIMITED:
            return math.inf
        if state == "saving":
            return _SAVING_S
        if not isinstance(self.hang_timeout_s, str):
            return self.hang_timeout_s
        # A hang that keeps coming back may be a rare slow step, so each one buys more time.
        repeats = sum(now - then < WINDOW_S for then in self._hangs)
        least = _LEAST_PATIENCE_S.get(role, 60.0) * 2 ** min(repeats, 8)
        if state in ("closing", "ended"):
            least = 0.0
        return float(max(least, 5 * slowest_step_s, _GRACE_S.get(state, 0.0)))

    def hung(self, now: float, silent_s: float = 0.0) -> None:
        # Time spent waiting for it earns no restarts back.
        self._failures = deque((then + silent_s, cause) for then, cause in self._failures)
        self._hangs.append(now)

    def failed(self, cause: str, now: float) -> float | None:
        """Seconds to wait before the next life, or None when the budget is spent."""
        self._failures.append((now, cause))
        while now - self._failures[0][0] > WINDOW_S:
            self._failures.popleft()
        if len(self._failures) > self.max_restarts:
            return None
        return float(min(1.0, 0.05 * 2 ** min(len(self._failures) - 1, 8)))

    @property
    def first_cause(self) -> str:
        """What began the current series of failures."""
        return self._failures[0][1]
