"""The processes of one machine, and the socket on which they report."""

import time
from collections.abc import Callable
from multiprocessing.connection import wait

from slipring.configs import TrainingConfig
from slipring.ipc.control import Inbox
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime.restart_group import PASS_S, Fault, JobsOf, Listener, RestartGroup
from slipring.runtime.restarts import RestartPolicy
from slipring.runtime.worker import Job


class ProcessPool:
    """A machine's restart groups, which it starts and watches."""

    def __init__(self, training: TrainingConfig, listener: Listener, tree: ProcessTree) -> None:
        self._training, self._listener, self._tree = training, listener, tree
        self._inbox, self._before = Inbox(), time.monotonic()
        self._groups: list[RestartGroup] = []
        # How much time the last pass counted.
        self.elapsed = 0.0

    def add_group(self, jobs: JobsOf, on_stop: Callable[[], None] = lambda: None) -> RestartGroup:
        """`on_stop` is called each time that the group's processes are gone."""
        policy = RestartPolicy(
            max_restarts=self._training.max_restarts, hang_timeout_s=self._training.hang_timeout_s
        )
        self._groups.append(RestartGroup(jobs, policy, self._listener, self._tree, on_stop))
        return self._groups[-1]

    def add(
        self, job: Callable[[int], Job], on_stop: Callable[[], None] = lambda: None
    ) -> RestartGroup:
        """A group of one process with one worker, whose job follows from its epoch."""
        return self.add_group(lambda epoch: [[job(epoch)]], on_stop)

    def start_missing(self) -> None:
        for group in self._groups:
            if not group.alive and time.monotonic() >= group.start_at:
                group.start(self._inbox.address)

    def watch(self, seconds: float = PASS_S) -> list[tuple[RestartGroup, Fault]]:
        """Wait up to `seconds` for an exit, hear all records, and stop what ended or failed."""
        live = [member.process for group in self._groups for member in group.running]
        wait([process.sentinel for process in live if process.exit_code is None], seconds)
        # Time in which this process itself did not run says nothing about others.
        now = time.monotonic()
        self.elapsed, self._before = min(now - self._before, 5 * PASS_S), now
        self._listener.registry.age(self.elapsed)
        for message in self._inbox.receive():
            self._listener.receive(message)
        return [(group, fault) for group in self._groups if (fault := group.inspect(self.elapsed))]

    def signal_all(self, number: int) -> None:
        for group in self._groups:
            for member in group.running:
                member.process.send(number)

    def close(self) -> None:
        for group in self._groups:
            group.stop()
        self._inbox.close()
