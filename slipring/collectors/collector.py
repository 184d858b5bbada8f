"""A collector: ask for actions, step environments, push rows."""

from collections import Counter, deque
from functools import cache
from typing import Any

from slipring.collectors.bad_steps import BadStepLog
from slipring.collectors.curriculum import CurriculumFollower
from slipring.collectors.group import CollectorSpec, SlotGroup
from slipring.data.devices import arrays_on
from slipring.data.scores import RecentScore, combine
from slipring.envs.seeds import Seeds
from slipring.envs.source import set_parameters
from slipring.inference.client import Decision
from slipring.ipc.arena import Fence
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.inference_ring import RequestWriter
from slipring.ipc.ingress import IngressWriter
from slipring.ipc.records import EpisodeTotals, InfoSums, Report, warner


class Collector:
    """The worker that steps environments and pushes their rows to the learner.

    Steps its groups in turn: while one steps, the others' requests are being served. `step` waits
    for no peer. It returns False when it can do nothing, and `waiting_on` says why.
    """

    doing = "step"

    def __init__(
        self, spec: CollectorSpec, life: Assignment, channels: Channels, report: Report
    ) -> None:
        self._spec, self._index, self._report, self._fence = spec, life.index, report, Fence()
        self._credit, self._use_policy = channels.credit.array(), channels.use_policy.array()
        self._phase, self._arrays = channels.phase.array(), arrays_on(spec.device)
        self._pending = pending = DeferredActions(channels.memory.arrays.marker())
        self._ingress = IngressWriter(channels.ingress[life.index], channels.learner_bell, pending)

        seeds = Seeds(seed=spec.seed, launch=life.launch, epoch=life.epoch, num_envs=spec.num_envs)
        first = life.first_env + sum(channels.envs[: life.index])
        spec.source.import_modules()
        seeds.seed_globals(first)
        evidence = life.among_logs(f"{life.name}-bad-step-{life.launch}-{life.epoch}.npz")
        # Each warning is given once.
        self._warn = warn = cache(warner(report))
        log = BadStepLog(life.name, spec.schema.layout, evidence, warn)
        self._curriculum = CurriculumFollower(spec.source.config.curriculum, channels.parameters)
        shared = warn, log, self._curriculum.values
        self._groups, rings = list[SlotGroup](), channels.inference
        for slot in rings.slots_of(life.index):
            writer = RequestWriter(rings, slot, channels.server_bell, pending)
            start = life.first_env + rings.rows[slot].start
            self._groups += [SlotGroup(spec, writer, start, seeds, self._arrays, pending, *shared)]
        # Building may have imported torch, or seeded a generator alike in every collector.
        seeds.seed_globals(first, 1)

        self._unstarted = deque(self._groups)
        self._idle: deque[SlotGroup] = deque()
        self._asking: deque[SlotGroup] = deque()
        # Steps taken or asked for, which is what credit limits.
        self._committed = self._ingress.steps
        self._group_steps = self._steps = 0
        self._totals: Counter[str] = Counter()
        self._drained = self.finished = False
        self.state, self.waiting_on = "first step", "learner"

    def step(self) -> bool:
        if self._unstarted:
            self._follow_curriculum()
            self._unstarted[0].start()
            self._idle.append(self._unstarted.popleft())
            return True
        if not self._ingress.push():
            return self._wait("ingress")
        if self._drained or int(self._phase[0]) != Phase.RUN:
            return self._drain()
        self._ask()
        if not self._asking:
            return self._wait("learner" if self._ingress.flush() else "ingress")
        if (decision := self._asking[0].client.take()) is None:
            self._pending.settle(wait=True)
            return self._wait("inference")
        self._follow_curriculum()
        self._advance(self._asking.popleft(), decision)
        return True

    def _follow_curriculum(self) -> None:
        if changes := self._curriculum.take_changes():
            set_parameters(
                [e for group in self._groups for e in group.env.envs], changes, self._warn
            )

    def _wait(self, reason: str) -> bool:
        self.waiting_on = reason
        return False

    def _ask(self) -> None:
        while self._idle and self._committed < self._credit[self._index]:
            self._fence()
            group = self._idle.popleft()
            group.client.ask(random=not self._use_policy[0])
            self._committed += group.size
            self._asking.append(group)

    def _advance(self, group: SlotGroup, decision: Decision) -> None:
        state, step = group.act(decision.action)
        steps = group.size - (0 if step.resetting is None else int(step.resetting.sum()))
        self._ingress.count(
            steps, 0 if step.missing_final_obs is None else int(step.missing_final_obs.sum())
        )
        group.accept(step)

        # The next request goes out first, so that it is served during the bookkeeping.
        self._committed -= group.size - steps
        self._idle.append(group)
        self._ask()

        rows = group.record(state, decision, step)
        self._steps += steps
        self._group_steps += 1
        if self._group_steps == len(self._groups):
            self.state = "running"
        if skipped := group.builder.take_skipped():
            self._ingress.count(0, skipped)
        if due := self._group_steps % (self._spec.metrics_interval * len(self._groups)) == 0:
            self._report_episodes(always=False)
        # A heartbeat reads a device's returns too, at a step that depends on the clock.
        held = self._spec.reproducible and self._arrays.deferred and not due
        score = None if held else self._new_score()
        self._ingress.offer(rows, steps, decision.version, score, group.builder.take_relabelled())

    def _new_score(self) -> RecentScore | None:
        changed = False
        for group in self._groups:
            changed, group.episodes.changed = changed or group.episodes.changed, False
        if not changed:
            return None
        scores = [group.episodes.recent.score() for group in self._groups]
        return combine(scores, [group.size for group in self._groups])

    def _report_episodes(self, *, always: bool = True) -> None:
        for group in self._groups:
            self._totals.update(group.episodes.take_totals())
            steps, ends = group.env.scalars.take(), group.final_info.take()
            if steps or ends:
                self._report(InfoSums(steps, ends))
        if self._totals["episodes"] or (always and any(self._totals.values())):
            self._report(EpisodeTotals(**self._totals))
            self._totals.clear()

    def _drain(self) -> bool:
        if not self._drained:
            self._report_episodes()
            held = [rows for group in self._groups for rows in group.drain()]
            self._ingress.count(0, sum(group.builder.take_skipped() for group in self._groups))
            self._ingress.offer(self._arrays.xp.concatenate(held), score=self._new_score())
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
