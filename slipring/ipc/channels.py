"""Everything that a run's processes share, allocated once by the supervisor."""

import enum
from collections.abc import Sequence

from slipring.configs import RuntimeSettings
from slipring.ipc.arena import Arena
from slipring.ipc.inference_ring import InferenceRings
from slipring.ipc.ingress import IngressRing
from slipring.ipc.linux import Doorbell
from slipring.ipc.weight_board import WeightBoard


class Phase(enum.IntEnum):
    RUN = 0
    # Collectors hand over what they hold, and end.
    DRAIN = 1
    # No more rows will come: the learner saves, and the rest end.
    FINISH = 2


def split_evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


class Channels:
    """Each array has one writing process, and each process sleeps on its own doorbell."""

    def __init__(
        self,
        settings: RuntimeSettings,
        *,
        num_collectors: int,
        request_size: int,
        action_size: int,
        row_bytes: int,
        policy_size: int,
    ) -> None:
        self.arena = arena = Arena()
        # For each collector, how many environments each of its groups has.
        self.groups: Sequence[Sequence[int]] = [
            split_evenly(envs, min(envs, settings.inference_slot_capacity))
            for envs in split_evenly(settings.num_envs, num_collectors)
        ]
        self.inference = InferenceRings(arena, self.groups, request_size, action_size)
        depth, slot_rows = settings.replay_ingress_depth, settings.replay_ingress_slot_rows
        self.ingress = [IngressRing(arena, depth, slot_rows, row_bytes) for _ in self.groups]
        self.weights = WeightBoard(arena, policy_size)
        # From the learner: the step count up to which each collector may go, and whether
        # actions come from the policy yet.
        self.credit = arena.reserve((num_collectors,), "int64")
        self.use_policy = arena.reserve((1,), "int64")
        # From the supervisor. A level and not a message, so that a replacement cannot miss it.
        self.phase = arena.reserve((1,), "int64")
        self.collector_bells = [Doorbell() for _ in self.groups]
        self.server_bell, self.learner_bell = Doorbell(), Doorbell()

    def _bells(self) -> list[Doorbell]:
        return [*self.collector_bells, self.server_bell, self.learner_bell]

    def enter(self, phase: Phase) -> None:
        self.phase.array()[0] = phase
        for bell in self._bells():
            bell.ring()

    def close(self) -> None:
        """Let go of the descriptors. The memory goes with its last view."""
        for bell in self._bells():
            bell.descriptor.close()
        self.arena.descriptor.close()
        vars(self.arena).pop("memory", None)
