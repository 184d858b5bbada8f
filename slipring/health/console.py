"""Messages and the progress line, on standard error."""

import contextlib
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Any

# Between progress lines when they go to a file.
LOG_INTERVAL_S = 10.0


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def progress_line(metrics: Mapping[str, Any], total_steps: int, state: str) -> str:
    mean = metrics["mean_return"]
    parts = [
        f"{metrics['wall_seconds']:.0f} s",
        f"{metrics['env_steps'] - metrics['rows_lost']:,}/{total_steps:,}",
        f"return {'-' if mean is None else format(mean, ',.1f')}",
        f"{metrics['steps_per_second']:,.0f} steps/s",
        f"{metrics['updates_per_second']:,.0f} updates/s",
        state,
    ]
    return "  ".join(parts)


class Console:
    """On a terminal the progress line redraws in place; elsewhere it is logged now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._logged_at = time.monotonic()

    def say(self, text: str) -> None:
        self._write(f"{printable(text)}\n")

    def progress(self, line: str) -> None:
        if self._live:
            self._write(line[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged_at >= LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            self.say(line)

    def _write(self, text: str) -> None:
        # A closed terminal or pipe must not end a run.
        with contextlib.suppress(OSError):
            print(f"\r\x1b[K{text}" if self._live else text, end="", file=sys.stderr, flush=True)
