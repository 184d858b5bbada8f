"""Everything that a run's processes share, allocated once by the supervisor."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slipring.configs import RuntimeSettings
from slipring.ipc.arena import Arena, Fence, Memory
from slipring.ipc.inference_ring import InferenceRings
from slipring.ipc.ingress import IngressRing
from slipring.ipc.linux import Doorbell
from slipring.ipc.parameter_board import ParameterBoard
from slipring.ipc.weight_board import WeightBoard


class Phase(enum.IntEnum):
    """How far a run is towards its end."""

    RUN = 0
    # Collectors hand over what they hold, and end.
    DRAIN = 1
    # No more rows will come: the learner saves, and the rest end.
    FINISH = 2


def split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The sizes of one request, answer and row, and of the policy's weights."""

    request_bytes: int
    answer_width: int
    row_bytes: int
    policy_size: int


class Channels:
    """A run's shared rings, weight board, credit and doorbells.

    Each array has one writing process, and each process sleeps on its own doorbell.
    """

    def __init__(
        self,
        settings: RuntimeSettings,
        sizes: Sizes,
        envs: Sequence[int],
        *,
        memory: Memory | None = None,
        relayed: bool = False,
    ) -> None:
        """`envs` counts each collector's environments. Payloads lie in `memory`, or on the host.

        With `relayed`, each collector is a whole node, and one process speaks for them all.
        """
        self.arena = arena = Arena()
        self.memory = memory = memory or arena
        self.envs = envs
        groups = [
            split_evenly(count, min(count, settings.inference_slot_capacity)) for count in envs
        ]
        self.inference = InferenceRings(
            arena, memory, [] if relayed else groups, sizes.request_bytes, sizes.answer_width
        )
        depth, slot_rows = settings.replay_ingress_depth, settings.replay_ingress_slot_rows
        self.ingress = [
            # There may be a thousand nodes, so each has only its share of a slot.
            IngressRing(
                arena,
                memory,
                depth,
                min(slot_rows, count) if relayed else slot_rows,
                sizes.row_bytes,
            )
            for count in envs
        ]
        memory.allocate()
        self.weights = WeightBoard(arena, sizes.policy_size)
        self.parameters = ParameterBoard(arena)
        # From the learner: the step count up to which each collector may go, and whether
        # actions come from the policy yet.
        self.credit = arena.reserve((len(envs),), "int64")
        self.use_policy = arena.reserve((1,), "int64")
        # From the supervisor, or the relay: those who are silent, whose credit others may use.
        self.absent = arena.reserve((len(envs),), "bool")
        # From the supervisor. A level and not a message, so that a replacement cannot miss it.
        self.phase = arena.reserve((1,), "int64")
        self.collector_bells = [Doorbell()] * len(envs) if relayed else [Doorbell() for _ in envs]
        self.server_bell, self.learner_bell, self.evaluator_bell = (Doorbell() for _ in range(3))

    def _bells(self) -> set[Doorbell]:
        return {*self.collector_bells, self.server_bell, self.learner_bell, self.evaluator_bell}

    def grant(self, credit: Sequence[int], fence: Fence) -> None:
        """Set the collectors' credit, and wake those whose has changed."""
        shared = self.credit.array()
        changes = zip(self.collector_bells, shared.tolist(), credit, strict=True)
        fence()
        shared[:] = credit
        for bell in {bell for bell, old, new in changes if new != old}:
            bell.ring()

    def mark_absent(self, absent: list[bool]) -> None:
        if (shared := self.absent.array()).tolist() != absent:
            shared[:] = absent
            self.learner_bell.ring()

    def with_fill(self, processes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add to each collector's health how many slots it has, and how many are in use."""
        for index, entry in enumerate(e for e in processes if e["role"] == "collector"):
            entry["requests_in_flight"] = self.inference.in_flight(index)
            entry["inference_slots"] = len(self.inference.slots_of(index))
            entry["ingress_slots_filled"] = self.ingress[index].counts().slots_filled
            entry["ingress_slots"] = self.ingress[index].depth
        return processes

    def enter(self, phase: Phase) -> None:
        self.phase.array()[0] = phase
        for bell in self._bells():
            bell.ring()

    def close(self) -> None:
        for bell in self._bells():
            bell.descriptor.close()
        for memory in {self.arena, self.memory}:
            memory.close()
