"""The launcher's end of a cluster. To the learner, each node is one collector with one ring.

A node's rows come as the result of one call, which Ray makes at most once, so none can come twice.
A node may only take steps that it has credit for, which bounds both the rows in flight and the
cost of losing it.
"""

import itertools
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slipring.envs.seeds import pair
from slipring.ipc.arena import Fence
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.ingress import IngressWriter, Slot
from slipring.ipc.parameter_board import ParameterReader
from slipring.ipc.records import NodeHealth, Notice, Report
from slipring.ipc.weight_board import WeightReader
from slipring.runtime.cluster.node import Node, NodeReport
from slipring.runtime.cluster.survey import join
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.plan import Plan
from slipring.runtime.restarts import RestartPolicy
from slipring.runtime.worker import HEARTBEAT_S, Job

# A node answers twice a second. After this long, others may use its credit.
ABSENT_S = 4.0
# How long a node may wait for a place before the run says so.
PLACING_S = 30.0


class NodeError(RuntimeError):
    """A node has failed in a way that no replacement would cure."""


def relay_job(plan: Plan, channels: Channels, jobs: Jobs, epoch: int) -> Job:
    """The job that stands in for all of a cluster's collectors."""
    life = jobs.assign("relay", epoch=epoch)
    return jobs.job("relay", Relay, plan, life, channels.collector_bells[0], (NodeError,))


@dataclass
class _Call:
    """A call to a node that has yet to return."""

    future: Future[Any]
    # Only time in which the relay itself ran, so that a suspended run loses no node.
    waited_s: float = 0.0


class _Link:
    """One node, through all its lives."""

    def __init__(
        self,
        plan: Plan,
        life: Assignment,
        index: int,
        group: Any,
        channels: Channels,
        report: Report,
    ) -> None:
        self._plan, self._relay, self._index, self._group = plan, life, index, group
        self._channels, self._report, self._name = channels, report, f"node-{index}"
        self._absent, self._parameters = (
            channels.absent.array(),
            ParameterReader(channels.parameters),
        )
        self._ingress = IngressWriter(channels.ingress[index], channels.learner_bell)
        self._policy = RestartPolicy(
            max_restarts=plan.config.training.max_restarts, hang_timeout_s="auto"
        )
        self._lives, self._processes = itertools.count(), list[dict[str, Any]]()
        self._backlog: deque[Slot] = deque()
        self._received = self._ingress.steps
        if life.epoch:
            # The last relay took its nodes with it, and whatever they had credit for.
            self._ingress.count(max(0, int(channels.credit.array()[index]) - self._received), 0)
        self.finished = self._drained = False
        self._place()

    def _place(self) -> None:
        plan, envs, index = self._plan, self._channels.envs, self._index
        machine = Machine(
            launch=self._relay.launch,
            prefix=f"{self._name}.",
            first_env=sum(envs[:index]),
            life=pair(self._relay.epoch, next(self._lives)),
        )
        self._actor = (
            ray.remote(Node)
            .options(
                num_cpus=plan.topology.node_cpus,
                max_concurrency=2,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote(plan, machine, envs[index], self._parameters.read())
        )
        # A life counts its steps from here, and has had credit up to `_granted` of the ring's.
        self._base = self._granted = self._received
        self._sent: tuple[Any, ...] = (None,) * 4
        self._granting: _Call | None = None
        self._taking: _Call | None = None
        self._placed = self._told_waiting = False
        self._set_absent(True)

    def _call(self, method: Any, *arguments: Any) -> _Call:
        future = method.remote(*arguments).future()
        future.add_done_callback(lambda _: self._channels.collector_bells[0].ring())
        return _Call(future)

    def _set_absent(self, absent: bool) -> None:
        if self._absent[self._index] != absent:
            self._absent[self._index] = absent
            self._channels.learner_bell.ring()

    def step(
        self, credit: int, use_policy: bool, draining: bool, version: int, weights: Any
    ) -> bool:
        busy = False
        try:
            if self._taking and self._taking.future.done():
                taking, self._taking, busy = self._taking, None, True
                self._unpack(taking.future.result())
            if self._granting and self._granting.future.done():
                granting, self._granting = self._granting, None
                granting.future.result()
        except RayError as error:
            # Ray may place a life on a node that it has yet to find dead, which is no news.
            news = self._placed or getattr(error, "actor_init_failed", False)
            self._lose(str(error).strip()[-2000:], news=news, replace=not draining)
        flushed = self._forward()
        if draining and self._absent[self._index] and not self._drained:
            self._write_off()
        if self._drained:
            self.finished = flushed
            return busy
        if flushed and not self._taking:
            self._taking = self._call(self._actor.take)
        wanted = (credit - self._base, use_policy, draining, version)
        if self._placed and not self._granting and wanted != self._sent:
            fresh = weights if version != self._sent[3] else None
            self._granting = self._call(self._actor.grant, *wanted, fresh, self._parameters.read())
            self._sent = wanted
            self._granted = max(self._granted, credit)
        return busy

    def _unpack(self, report: NodeReport) -> None:
        if self._placed and self._absent[self._index]:
            self._report(Notice(f"{self._name} answers again."))
        self._placed = True
        self._set_absent(False)
        self._ingress.count(report.steps_taken, report.rows_skipped)
        self._backlog += report.slots
        self._received += sum(slot.steps for slot in report.slots)
        for record in report.records:
            self._report(record)
        if report.processes or report.restarts:
            self._processes = report.processes or self._processes
            self._tell(report.restarts)
        if report.error:
            raise NodeError(report.error)
        self._drained = report.drained

    def _forward(self) -> bool:
        """Move the backlog into the ring. False while the ring is full."""
        while self._backlog and self._ingress.push():
            self._ingress.offer(*self._backlog.popleft())
        return not self._backlog and self._ingress.flush()

    def _tell(self, restarts: int = 0, state: str | None = None) -> None:
        entries = [entry | {"state": state or entry["state"]} for entry in self._processes]
        self._report(NodeHealth(index=self._index, processes=entries, restarts=restarts))

    @property
    def _label(self) -> str:
        return f"{self._name} ({self._processes[0]['node']})" if self._processes else self._name

    def mind_silence(self, elapsed: float, draining: bool) -> None:
        """Ray gives a call no deadline, and its keepalive is slow to find a half-open link."""
        calls, now = [call for call in (self._taking, self._granting) if call], time.monotonic()
        for call in calls:
            call.waited_s += elapsed
        longest = max((call.waited_s for call in calls), default=0.0)
        silent = self._taking.waited_s if self._taking else 0.0
        if self._placed and longest > self._policy.patience("node", "running", 0.0, now):
            self._policy.hung(now)
            self._lose(f"it left a call open for {longest:.0f} s", news=True, replace=not draining)
        elif self._placed and silent > ABSENT_S and not self._absent[self._index]:
            self._set_absent(True)
            self._tell(state="silent")
            self._report(Notice(f"{self._label} does not answer; training goes on."))
        elif not self._placed and silent > PLACING_S and not self._told_waiting:
            self._told_waiting = True
            room = f"a node of its own with {self._plan.topology.node_cpus} free CPUs"
            self._report(Notice(f"{self._name} waits until Ray has {room}."))

    def _write_off(self) -> None:
        """Count all the credit that this life still had as steps taken, and so as lost."""
        self._ingress.count(max(0, self._granted - self._received), 0)
        self._taking = self._granting = None
        self._drained = True
        ray.kill(self._actor)

    def _lose(self, cause: str, *, news: bool, replace: bool) -> None:
        self._write_off()
        message = f"{self._label} was lost: {cause}"
        if news:
            self._tell(1, "lost")
            self._report(Notice(message + "\nIt is replaced when Ray has room." * replace))
        if replace:
            if self._policy.failed(message, time.monotonic()) is None:
                limit = f"training.max_restarts={self._policy.max_restarts}"
                first = self._policy.first_cause
                raise NodeError(f"{self._name} failed beyond {limit}. At first, {first}")
            self._drained = False
            self._place()


class Relay:
    """The worker that carries rows from a cluster's nodes, and weights and credit to them."""

    state, waiting_on, doing = "running", "nodes", "relay"

    def __init__(self, plan: Plan, life: Assignment, channels: Channels, report: Report) -> None:
        self._channels, self._fence = channels, Fence()
        join(str(plan.config.cluster.address))
        # Ray keeps the nodes apart, and finds a lost one's bundle another.
        bundles = [{"CPU": float(plan.topology.node_cpus or 1)}] * plan.topology.num_collectors
        group = ray.util.placement_group(bundles, "STRICT_SPREAD")
        self._links = [_Link(plan, life, i, group, channels, report) for i in range(len(bundles))]
        self._board = WeightReader(channels.weights)
        self._staged = np.zeros(plan.sizes.policy_size, np.float32)
        self._version, self._weights = -1, None
        self._credit, self._use_policy = channels.credit.array(), channels.use_policy.array()
        self._phase, self._stepped_at = channels.phase.array(), time.monotonic()
        self.finished = False

    def step(self) -> bool:
        # Credit first: it is granted only after the weights that it is meant for.
        credit = self._credit.tolist()
        self._fence()
        use_policy, draining = bool(self._use_policy[0]), int(self._phase[0]) != Phase.RUN
        if (version := self._board.read(self._staged)) is not None:
            # Stored once, however many nodes fetch it.
            self._version, self._weights = version, ray.put(self._staged)
        busy = [
            link.step(own, use_policy, draining, self._version, self._weights)
            for link, own in zip(self._links, credit, strict=True)
        ]
        before, self._stepped_at = self._stepped_at, time.monotonic()
        for link in self._links:
            link.mind_silence(min(self._stepped_at - before, 2 * HEARTBEAT_S), draining)
        self.finished = all(link.finished for link in self._links)
        return any(busy)

    def stats(self) -> dict[str, Any]:
        return {"nodes_present": int((~self._channels.absent.array()).sum())}

    def close(self) -> None:
        ray.shutdown()
