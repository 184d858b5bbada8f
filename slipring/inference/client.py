"""A collector's requests for actions."""

import numpy as np

from slipring.data.layout import ObservationLayout
from slipring.ipc.inference_ring import Asker

# The policy version of actions that were drawn at random.
RANDOM = -1


class InferenceClient:
    """Gets actions for one group of environments, one request at a time.

    A request is the actor's observation columns and then the exploration noise. With the noise
    drawn here the server has no state, and how it batches cannot change anyone's stream.
    """

    def __init__(
        self,
        slot: Asker,
        layout: ObservationLayout,
        observations: np.ndarray,
        generator: np.random.Generator,
    ) -> None:
        """`observations` is the packed `[N, bytes]` buffer that each `ask` reads."""
        self._slot, self._generator = slot, generator
        self._copies = []
        start = 0
        for leaf in (layout.leaves[index] for index in layout.actor):
            source = leaf.view(observations).reshape(len(observations), leaf.size)
            self._copies.append((slot.request[:, start : start + leaf.size], source))
            start += leaf.size
        self._noise = slot.request[:, start:]
        self._random = False

    def ask(self, *, random: bool) -> None:
        self._random = random
        if not random:
            for target, source in self._copies:
                target[:] = source
            self._noise[:] = self._generator.standard_normal(self._noise.shape, np.float32)
            self._slot.ask()

    def take(self) -> tuple[np.ndarray, int] | None:
        """New `[N, d]` actions in [-1, 1] and their policy version; None until they are there."""
        if self._random:
            return self._generator.random(self._slot.actions.shape, np.float32) * 2 - 1, RANDOM
        version = self._slot.answer()
        return None if version is None else (self._slot.actions.copy(), version)
