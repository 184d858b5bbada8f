"""A collector node: one machine's collectors and server, with this in the learner's place."""

import dataclasses
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slipring.data.scores import RecentScore, combine
from slipring.health.registry import WorkerRegistry
from slipring.ipc.arena import Fence
from slipring.ipc.channels import Channels, Phase, split_evenly
from slipring.ipc.ingress import IngressReader, Slot
from slipring.ipc.linux import usable_cores
from slipring.ipc.pacing import share_credit
from slipring.ipc.process_tree import ProcessTree
from slipring.ipc.records import EpisodeTotals, InfoSums, Message, Notice, Record
from slipring.ipc.weight_board import WeightWriter
from slipring.runtime import topology
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.plan import Plan
from slipring.runtime.process_pool import ProcessPool
from slipring.runtime.restart_group import PASS_S
from slipring.runtime.sequence import RunSequence
from slipring.runtime.worker import HEARTBEAT_S


@dataclass(frozen=True, kw_only=True)
class NodeReport:
    """All that a node has had since the last one."""

    slots: list[Slot]
    steps_taken: int
    rows_skipped: int
    restarts: int
    # Episode totals, logged scalars and notices.
    records: list[Record]
    # Twice a second, the health of its processes.
    processes: list[dict[str, Any]] | None
    drained: bool
    error: str | None


class Node:
    """The Ray actor that runs one machine's collectors and server.

    `grant` and `take` may run at once, on two threads, but neither beside itself.
    """

    def __init__(self, plan: Plan, machine: Machine, envs: int, parameters: Any) -> None:
        training, cores = plan.config.training, min(usable_cores(), plan.topology.node_cpus or 1)
        shares = split_evenly(envs, topology.node_collectors(training, envs, cores))
        rows = min(plan.settings.replay_ingress_slot_rows, envs)
        settings = dataclasses.replace(plan.settings, replay_ingress_slot_rows=rows)
        self._channels = channels = Channels(settings, plan.sizes, shares)
        self._given: dict[str, Any] = {}
        self._follow(*parameters)
        jobs = Jobs(plan, channels, machine)
        self.registry, self._records = WorkerRegistry(), list[Record]()
        self._pool = pool = ProcessPool(training, self, ProcessTree())
        pool.add(lambda _: jobs.server())
        self._collectors = [pool.add(partial(jobs.collector, i)) for i in range(len(shares))]
        self._sequence = RunSequence(channels, self._collectors)
        self._rings = list(map(IngressReader, channels.ingress, channels.collector_bells))
        self._board, self._fence = WeightWriter(channels.weights), Fence()
        self._scores: list[RecentScore | None] = [None] * len(shares)
        self._limit, self._draining = 0, False
        self._error: str | None = None
        self._told = (0, 0, 0)
        self._watched_at = self._reported_at = 0.0

    def receive(self, message: Message) -> None:
        self.registry.hear(message)
        if isinstance(message.record, EpisodeTotals | InfoSums | Notice):
            self._records.append(message.record)

    def notice(self, text: str) -> None:
        self._records.append(Notice(text))

    def log(self, name: str) -> None:
        """What its processes print goes to this actor's own log, which Ray keeps."""

    def _follow(self, steps: int, given: dict[str, Any]) -> None:
        """Copy what the head's parameter board holds."""
        self._channels.parameters.steps.array()[0] = steps
        if given != self._given:
            self._given = given
            self._channels.parameters.publish(given)

    def grant(
        self,
        limit: int,
        use_policy: bool,
        draining: bool,
        version: int,
        weights: np.ndarray | None,
        parameters: Any,
    ) -> None:
        """Let the collectors deliver `limit` steps in all."""
        self._follow(*parameters)
        if weights is not None:
            self._board.draft()[:] = weights
            self._board.publish(version)
        self._channels.use_policy.array()[0] = use_policy
        self._limit, self._draining = limit, draining
        self._channels.learner_bell.ring()

    def take(self) -> NodeReport:
        """Returns once there are rows, or a report is due. The node is supervised meanwhile."""
        while True:
            drained, slots = self._supervise(), self._read()
            self._extend_credit()
            due = time.monotonic() - self._reported_at >= HEARTBEAT_S
            if slots or due or drained or self._error:
                break
            self._channels.learner_bell.wait(PASS_S)
        counts = [ring.counts() for ring in self._channels.ingress]
        taken, skipped = sum(c.steps_taken for c in counts), sum(c.rows_skipped for c in counts)
        before, self._told = self._told, (taken, skipped, self.registry.restarts)
        records, self._records = self._records, []
        return NodeReport(
            slots=slots,
            steps_taken=taken - before[0],
            rows_skipped=skipped - before[1],
            restarts=self.registry.restarts - before[2],
            records=records,
            processes=self._processes() if due else None,
            drained=drained,
            error=self._error,
        )

    def _supervise(self) -> bool:
        """Whether the collectors have handed over their last rows and ended."""
        pool, sequence = self._pool, self._sequence
        if time.monotonic() - self._watched_at >= PASS_S:
            self._watched_at = time.monotonic()
            sequence.advance(pool.elapsed, done=self._draining)
            if running := sequence.phase == Phase.RUN:
                pool.start_missing()
            for group, fault in pool.watch(0):
                self._error = self._error or (group.restart(fault) if running else None)
        return sequence.phase == Phase.FINISH

    def _read(self) -> list[Slot]:
        slots = []
        for index, ring in enumerate(self._rings):
            while (slot := ring.peek()) is not None:
                self._scores[index] = slot.score or self._scores[index]
                score = slot.score and combine(self._scores, self._channels.envs)
                slots.append(slot._replace(rows=slot.rows.copy(), score=score))
                ring.release(slot)
        return slots

    def _extend_credit(self) -> None:
        channels, delivered = self._channels, [ring.steps for ring in self._rings]
        credit, absent = channels.credit.array().tolist(), [c.silent for c in self._collectors]
        left = self._limit - sum(delivered)
        channels.grant(share_credit(left, delivered, credit, channels.envs, absent), self._fence)

    def _processes(self) -> list[dict[str, Any]]:
        self._reported_at = time.monotonic()
        return self._channels.with_fill(self.registry.as_json())
