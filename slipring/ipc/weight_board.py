"""The newest policy weights, for any number of readers.

    the writer fills buffer (n + 1) % 2 --fence--> `published` becomes n + 1

The buffer of publication n is not written again until n + 1 is out. So a reader that sees the same
count before and after its copy has a whole one; otherwise it copies again. The writer never waits,
and one killed in mid-write leaves the last publication intact.
"""

import numpy as np

from slipring.ipc.arena import Arena, Fence


class WeightBoard:
    """Two shared buffers of flat weights, and the count of publications."""

    def __init__(self, arena: Arena, size: int, dtype: str = "float32") -> None:
        self.published = arena.reserve((1,), "int64")
        self.versions = arena.reserve((2,), "int64")
        self.buffers = arena.reserve((2, size), dtype)


class _End:
    def __init__(self, board: WeightBoard) -> None:
        self._published, self._versions = board.published.array(), board.versions.array()
        self._buffers, self._fence = board.buffers.array(), Fence()


class WeightWriter(_End):
    """The learner's end of the weight board."""

    def draft(self) -> np.ndarray:
        """The buffer to fill before `publish`."""
        self._fence()
        return self._buffers[(self._published[0] + 1) % 2]

    def publish(self, version: int) -> None:
        self._versions[(self._published[0] + 1) % 2] = version
        self._fence()
        self._published[0] += 1


class WeightReader(_End):
    """One reader's end of the weight board."""

    _seen = 0

    def read(self, into: np.ndarray) -> int | None:
        """Copy the weights and return their version, if there are new ones."""
        while (count := int(self._published[0])) != self._seen:
            self._fence()
            into[:] = self._buffers[count % 2]
            version = int(self._versions[count % 2])
            self._fence()
            if self._published[0] == count:
                self._seen = count
                return version
        return None
