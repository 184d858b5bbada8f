"""What the runtime needs from an algorithm that trains on rollouts."""

import abc
from typing import Any, ClassVar

from slipring.algorithms.algorithm import Algorithm, Batch
from slipring.algorithms.recurrence import SERIAL
from slipring.data.fields import RowField, Source
from slipring.data.tensors import Tensors


class OnPolicyAlgorithm(Algorithm):
    """An algorithm that makes `epochs` passes over each rollout, and then needs a new one.

    Before the passes it fills in its fields whose source is `Source.LEARNER`, in two stages. A
    rollout's rows are in order of environment and then of time, and their number varies a little.
    Its state counts them in `rollouts`.
    """

    # Whether the next rollout is collected, with the weights from before, during the passes.
    overlaps: ClassVar[bool] = False
    fields = (*Algorithm.fields, SERIAL, RowField("version", Source.VERSION, dtype="int64"))

    @property
    def burn_in(self) -> int:
        return 0

    @abc.abstractmethod
    def assess(self, state: Tensors, batch: Batch) -> Tensors:
        """Values for each row of a minibatch, by name. It is compiled, as updates are."""

    @abc.abstractmethod
    def prepare(self, state: Tensors, rollout: dict[str, Any]) -> tuple[Tensors, Tensors]:
        """The tensors of the state that change, and the rollout's `LEARNER` fields by name.

        `rollout` has the stored fields, with observations left packed, and what `assess` gave.
        """

    def conclude(self, state: Tensors, observations: Any) -> Tensors:
        """What changes after the passes over a rollout: the normalisers."""
        changed: Tensors = {}
        for network in self.every_network():
            changed |= network.observe(state, observations, state["rollouts"])
        return changed
