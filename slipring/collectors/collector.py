"""A collector: ask for actions, step environments, push rows."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slipring.collectors.episodes import Episodes
from slipring.collectors.guard import Guard
from slipring.collectors.seeds import Seeds
from slipring.collectors.windows import Windows
from slipring.data.schema import RowSchema
from slipring.envs.source import EnvSource
from slipring.inference.client import InferenceClient
from slipring.ipc.arena import Fence
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.control import Report
from slipring.ipc.inference_ring import Asker
from slipring.ipc.ingress import IngressWriter


@dataclass(frozen=True, kw_only=True)
class CollectorPlan:
    index: int
    name: str
    source: EnvSource
    schema: RowSchema
    n_step: int
    gamma: float
    metrics_interval: int
    seeds: Seeds
    # Where a step with a non-finite value is saved.
    evidence: Path


class _Group:
    """The environments that share an inference slot, and so step together."""

    def __init__(self, plan: CollectorPlan, channels: Channels, slot: int) -> None:
        rows, layout = channels.inference.rows[slot], plan.schema.layout
        self.first_env, self.size = rows.start, rows.stop - rows.start
        self.env = plan.source.build(self.size)
        self.observations = np.zeros((self.size, layout.nbytes), np.uint8)
        self.client = InferenceClient(
            Asker(channels.inference, slot, channels.server_bell),
            layout,
            self.observations,
            plan.seeds.for_actions(rows.start),
        )
        self.windows = Windows(plan.schema, self.size, plan.n_step, plan.gamma)
        self.episodes = Episodes(self.size)
        self.guard = Guard(layout, plan.name, rows.start, plan.evidence)


class Collector:
    """Steps its groups in turn: while one steps, the others' requests are being served.

    `step` never blocks. It returns False when it can do nothing, and `waiting_on` says why.
    """

    def __init__(self, plan: CollectorPlan, channels: Channels, report: Report) -> None:
        self._plan, self._report, self._fence = plan, report, Fence()
        self._credit, self._use_policy = channels.credit.array(), channels.use_policy.array()
        self._phase = channels.phase.array()
        self._ingress = IngressWriter(channels.ingress[plan.index], channels.learner_bell)
        plan.seeds.seed_globals(plan.index)
        slots = channels.inference.slots_of(plan.index)
        self._groups = [_Group(plan, channels, slot) for slot in slots]
        self._unstarted = deque(self._groups)
        self._idle: deque[_Group] = deque()
        self._asking: deque[_Group] = deque()
        # Steps taken or asked for, which is what credit limits.
        self._committed = self._ingress.steps
        self._group_steps = self._steps = 0
        self._episodes = {"episodes": 0, "return_sum": 0.0, "length_sum": 0}
        self._drained = self.finished = False
        self.state, self.waiting_on = "first step", "learner"

    def step(self) -> bool:
        if self._unstarted:
            self._start(self._unstarted.popleft())
            return True
        if not self._ingress.push():
            return self._wait("ingress")
        if self._drained or int(self._phase[0]) != Phase.RUN:
            return self._drain()
        self._ask()
        if not self._asking:
            return self._wait("learner" if self._ingress.flush() else "ingress")
        answer = self._asking[0].client.take()
        if answer is None:
            return self._wait("inference")
        self._advance(self._asking.popleft(), *answer)
        return True

    def _wait(self, reason: str) -> bool:
        self.waiting_on = reason
        return False

    def _start(self, group: _Group) -> None:
        observations = group.env.reset(self._plan.seeds.for_env(group.first_env))
        group.guard.check_step({"reset": observations})
        group.observations[:] = observations
        self._idle.append(group)

    def _ask(self) -> None:
        while self._idle and self._committed < self._credit[self._plan.index]:
            self._fence()
            group = self._idle.popleft()
            group.client.ask(random=not self._use_policy[0])
            self._committed += group.size
            self._asking.append(group)

    def _advance(self, group: _Group, action: np.ndarray, version: int) -> None:
        state = group.observations.copy()
        group.guard.check_action(state, action)
        step = group.env.step(self._plan.source.bounds.scale(action))
        resets = 0 if step.resetting is None else int(step.resetting.sum())
        skipped = 0 if step.blind is None else int(step.blind.sum())
        self._ingress.count(group.size - resets, skipped)
        seen = {"state": state, "next_state": step.outcome}
        if step.observation is not step.outcome:
            seen["reset"] = step.observation
        group.guard.check_step(seen, action=action, reward=step.reward)

        # The next request goes out first, so that it is served during the bookkeeping.
        group.observations[:] = step.observation
        self._committed -= resets
        self._idle.append(group)
        self._ask()

        returns, lengths = group.episodes.add(step)
        rows = group.windows.push(state, action, step)
        self._ingress.offer(rows, group.size - resets, version, returns)
        self._account(group.size - resets, returns, lengths)

    def _account(self, steps: int, returns: list[float], lengths: list[int]) -> None:
        self._steps += steps
        self._group_steps += 1
        if returns:
            self._episodes["episodes"] += len(returns)
            self._episodes["return_sum"] += sum(returns)
            self._episodes["length_sum"] += sum(lengths)
        if self._group_steps == len(self._groups):
            self.state = "running"
        if self._group_steps % (self._plan.metrics_interval * len(self._groups)) == 0:
            self._report_episodes()

    def _report_episodes(self) -> None:
        if self._episodes["episodes"]:
            self._report("episodes", **self._episodes)
            self._episodes = dict.fromkeys(self._episodes, 0)

    def _drain(self) -> bool:
        if not self._drained:
            held = [group.windows.drain(group.observations) for group in self._groups]
            self._ingress.offer(np.concatenate(held))
            self._drained = True
        self.finished = self._ingress.flush()
        return self.finished or self._wait("ingress")

    def stats(self) -> dict[str, Any]:
        self._report_episodes()
        steps, self._steps = self._steps, 0
        return {"counts": {"steps": steps}}

    def close(self) -> None:
        for group in self._groups:
            group.env.close()
