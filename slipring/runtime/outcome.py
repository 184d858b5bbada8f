"""Why a run ends, and the signals that can end it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slipring.ipc.linux import STOP_SIGNALS


class Outcome:
    """The signal, error or request, if any, that cuts a run short."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.error: str | None = None
        self.stopped, self._signalled_at = False, 0.0

    @property
    def cut_short(self) -> bool:
        return self.stopped or self.signal is not None or self.error is not None

    @property
    def status(self) -> str:
        return "failed" if self.error else "interrupted" if self.cut_short else "completed"

    def fail(self, error: str) -> None:
        self.error = error if self.error is None else f"{self.error}\nThen {error}"

    def catching_signals(self) -> contextlib.AbstractContextManager[None]:
        return _handling(STOP_SIGNALS, self._interrupt)

    def _interrupt(self, number: int, _: Any) -> None:
        if self.signal is None:
            self.signal, self._signalled_at = number, time.monotonic()
        # A second Ctrl-C ends the run without its save. Wrappers such as `timeout` pass one signal
        # on twice, but within moments.
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt

    def suspending(self, send: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
        """Pass Ctrl-Z on with `send`: children are in groups that the terminal does not reach."""

        def suspend(*_: Any) -> None:
            send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            send(signal.SIGCONT)

        return _handling([signal.SIGTSTP], suspend)


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can have handlers. `nohup` keeps its SIGHUP ignored."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
