"""One call in a process of its own, for work that would leave memory, threads or a GPU held."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import cloudpickle

Result = TypeVar("Result")


class ProcessError(RuntimeError):
    """The process ended without a result. The message ends with the last that it printed."""


def call(function: Callable[[], Result]) -> Result:
    """What `function` returns there. It travels by cloudpickle, and its output is dropped."""
    with tempfile.TemporaryDirectory(prefix="slipring-") as folder:
        result, output = Path(folder, "result"), Path(folder, "output")
        with output.open("wb") as file:
            process = subprocess.run(
                [sys.executable, "-m", __name__, result],
                input=cloudpickle.dumps(function),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdout=file,
                stderr=file,
            )
        if not result.exists():
            last = output.read_text(errors="replace")[-4000:].rstrip()
            raise ProcessError(f"its process ended with code {process.returncode}\n{last}")
        return pickle.loads(result.read_bytes())


def _main() -> None:
    # Exit handlers are skipped: a simulator's can take long, or never return.
    try:
        Path(sys.argv[1]).write_bytes(cloudpickle.dumps(pickle.load(sys.stdin.buffer)()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
