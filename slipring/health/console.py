"""Messages and progress, on standard error."""

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from slipring.health.text import printable, progress_line

# Between progress lines when they go to a file.
LOG_INTERVAL_S = 10.0


class Console:
    """A run's output on standard error.

    On a terminal the live view redraws in place; elsewhere a line is logged now and then.
    """

    def __init__(self, *, live: bool = True) -> None:
        self._wants_view = live and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._view: Any = None
        self._size: tuple[int, int] | None = None
        self._logged_at = time.monotonic()

    def say(self, text: str) -> None:
        # A closed terminal or pipe must not end a run.
        with contextlib.suppress(OSError):
            if self._view:
                self._view.console.out(printable(text), highlight=False)
            else:
                print(printable(text), file=sys.stderr, flush=True)

    def show(self, health: Mapping[str, Any], note: str) -> None:
        if self._wants_view:
            with contextlib.suppress(OSError):
                self._draw(health)
        elif time.monotonic() - self._logged_at >= LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self.say(progress_line(health, health["total_steps"], note))

    def _draw(self, health: Mapping[str, Any]) -> None:
        from rich import console, live

        from slipring.health.view import render

        if self._view is None:
            self._view = live.Live(
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._view.start()
            # A run that is killed could not bring a hidden cursor back.
            self._view.console.show_cursor(True)
        before, self._size = self._size, self._view.console.size
        if before not in (None, self._size):
            # The terminal has wrapped the old view anew, so its lines can no longer be counted.
            self._view.console.clear()
        self._view.update(render(health, *self._view.console.size), refresh=True)

    def close(self) -> None:
        if self._view:
            with contextlib.suppress(OSError):
                self._view.stop()
            self._view = None
