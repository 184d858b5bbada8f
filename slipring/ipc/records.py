"""What workers tell the supervisor: one type for each kind of record."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from slipring.data.progress import Progress


@dataclass(frozen=True)
class Notice:
    """A sentence for the console and the supervisor's log."""

    text: str


@dataclass(frozen=True)
class StateChange:
    """A worker's new state, such as `compiling`, between two heartbeats."""

    state: str


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """A worker's state and figures for the `seconds` since its last heartbeat."""

    state: str
    seconds: float
    # Seconds asleep, by what it waited for.
    waits: dict[str, float]
    slowest_step_s: float
    # As `Worker.stats` gives them.
    stats: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The error that ended a worker. It is `fatal` if a restart would only meet it again."""

    traceback: str
    fatal: bool


@dataclass(frozen=True, kw_only=True)
class EpisodeTotals:
    """A collector's sums since its last ones: over ended episodes, and over steps."""

    episodes: int = 0
    return_sum: float = 0.0
    length_sum: int = 0
    episodes_dropped: int = 0
    steps: int = 0
    reward_sum: float = 0.0


@dataclass(frozen=True)
class InfoSums:
    """The sum and count of each logged number of `info`, since the collector's last ones."""

    # Over steps, and over the last steps of episodes.
    sums: dict[str, tuple[float, int]]
    final_sums: dict[str, tuple[float, int]]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The score of the weights after `env_steps` of training."""

    env_steps: int
    mean_return: float
    mean_length: float
    success_rate: float | None
    final_info: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Restored:
    """Where a new learner starts, and how many rows the rings had given out by then."""

    progress: Progress
    rows_released: int


@dataclass(frozen=True, kw_only=True)
class Training:
    """The learner's counters, and its mean losses since its last ones."""

    progress: Progress
    losses: dict[str, float]
    policy_lag: int
    # From this learner's first update to its latest.
    steps_per_second: float
    updates_per_second: float


@dataclass(frozen=True, kw_only=True)
class NodeHealth:
    """The processes of a cluster's node, and how many it has restarted since its last report."""

    index: int
    processes: list[dict[str, Any]]
    restarts: int


Record = (
    Notice
    | StateChange
    | Heartbeat
    | Failure
    | EpisodeTotals
    | InfoSums
    | Evaluation
    | Restored
    | Training
    | NodeHealth
)
Report = Callable[[Record], None]
_KINDS = {kind.__name__: kind for kind in typing.get_args(Record)}


class Message(NamedTuple):
    """A record, with the name of the worker that sent it and the number of that worker's life."""

    name: str
    epoch: int
    record: Record

    def pack(self) -> bytes:
        content = [*self, type(self.record).__name__]
        return msgpack.packb(content, default=vars, unicode_errors="backslashreplace")

    @classmethod
    def unpack(cls, content: bytes) -> "Message":
        name, epoch, fields, kind = msgpack.unpackb(content)
        if "progress" in fields:
            fields["progress"] = Progress(**fields["progress"])
        return cls(name, epoch, _KINDS[kind](**fields))


def warner(report: Report) -> Callable[[str], None]:
    """A function that reports its text as a `Notice`."""
    return lambda text: report(Notice(text))
