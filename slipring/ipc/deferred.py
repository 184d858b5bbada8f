"""What must not happen until a device has caught up."""

from collections import deque
from collections.abc import Callable
from typing import Protocol


class Event(Protocol):
    """A point in a device's queue of work, with the interface of a CUDA event."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class DeferredActions:
    """A queue of actions, each run in order once the device's work before it is complete."""

    def __init__(self, mark: Callable[[], Event] | None = None) -> None:
        """`mark` makes an event behind the work queued so far. Without it, nothing waits."""
        self._mark = mark
        self._queue: deque[tuple[Event, Callable[[], None]]] = deque()

    def then(self, action: Callable[[], None]) -> None:
        if self._mark is None:
            action()
        else:
            self._queue.append((self._mark(), action))

    def settle(self, *, wait: bool) -> None:
        """Run the actions whose time has come, or with `wait` all of them."""
        while self._queue and (wait or self._queue[0][0].query()):
            event, action = self._queue.popleft()
            event.synchronize()
            try:
                action()
            except BaseException:
                # The actions behind a failed check would publish what it found at fault.
                self._queue.clear()
                raise
