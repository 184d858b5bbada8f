"""Every process on one timeline, in the JSON format that Perfetto opens."""

import contextlib
import json
import os
import threading
from pathlib import Path

# For each life of a worker; about 10 MB.
MOST_SPANS = 100_000
SUFFIX = ".spans"


class Spans:
    """One worker's spans, as lines of a file. Times are on the monotonic clock, which all share."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._left = path, MOST_SPANS
        self._where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        kinds = ("thread_name", "process_name")[: 1 + (self._where["pid"] == self._where["tid"])]
        self._events = [{"ph": "M", "name": kind, "args": {"name": name}} for kind in kinds]

    def add(self, name: str, began: float, ended: float) -> None:
        if self._left:
            self._left -= 1
            start, stop = round(began * 1e6), round(ended * 1e6)
            self._events.append({"ph": "X", "name": name, "ts": start, "dur": stop - start})  # type: ignore[dict-item]

    def flush(self) -> None:
        events, self._events = self._events, []
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.writelines(json.dumps(event | self._where) + "\n" for event in events)


def merge(logs: Path, out: Path) -> None:
    """Join the workers' files into `out`, and delete them."""
    paths = sorted(logs.glob(f"*{SUFFIX}"))
    if not paths:
        return
    # A killed worker may have left half a line.
    lines = (line for path in paths for line in path.read_text().splitlines())
    whole = (line for line in lines if line.count('"ph"') == 1 and line.endswith("}"))
    out.write_text('{"traceEvents": [\n' + ",\n".join(whole) + "\n]}\n")
    for path in paths:
        path.unlink()
