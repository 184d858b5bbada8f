"""One call in a process of its own, for work that would leave memory, threads or a GPU held."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import TypeVar

import cloudpickle

Result = TypeVar("Result")


class ProcessError(RuntimeError):
    """The process ended without a result. The message ends with the last that it printed."""


class Pickled:
    """A value as it is now. Unpickled in another process, it is the value itself."""

    def __init__(self, value: object) -> None:
        self._bytes = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._bytes,)


def call(function: Callable[[], Result]) -> Result:
    """What `function` returns there. It travels by cloudpickle, and its output is dropped."""
    # Files without names, so that a caller that is killed leaves none behind.
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.run(
            [sys.executable, "-m", __name__, str(result.fileno())],
            input=cloudpickle.dumps(function),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=log,
            stderr=log,
            pass_fds=[result.fileno()],
        )
        result.seek(0)
        if pickled := result.read():
            return pickle.loads(pickled)
        log.seek(0)
        last = log.read()[-4000:].rstrip()
        raise ProcessError(f"its process ended with code {process.returncode}\n{last}")


def _main() -> None:
    # Exit handlers are skipped: a simulator's can take long, or never return.
    try:
        with open(int(sys.argv[1]), "wb") as result:
            result.write(cloudpickle.dumps(pickle.load(sys.stdin.buffer)()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
