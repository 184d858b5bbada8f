"""A collector's requests for actions."""

import numpy as np

from slipring.data.arrays import Array, Arrays
from slipring.data.layout import UNAVAILABLE
from slipring.data.requests import RequestSchema
from slipring.ipc.inference_ring import RequestWriter
from slipring.policies.actions import Actions

# The policy version of actions that were drawn at random.
RANDOM = -1


class InferenceClient:
    """Gets actions for one group of environments, one request at a time.

    With the noise drawn here the server has no state, and how it batches cannot change anyone's
    stream.
    """

    def __init__(
        self,
        slot: RequestWriter,
        schema: RequestSchema,
        actions: Actions,
        observations: Array,
        arrays: Arrays,
        generator: np.random.Generator,
    ) -> None:
        """`observations` is the packed `[N, bytes]` buffer that each `ask` reads."""
        self._slot, self._actions, self._arrays = slot, actions, arrays
        self._normal, self._uniform = (arrays.sampler(k, generator) for k in ("normal", "uniform"))
        # A host environment behind a device's ring packs its request here, and copies it once.
        self._bridged = arrays.device != slot.arrays.device
        request = arrays.zeros(slot.request.shape, "uint8") if self._bridged else slot.request
        self._request = request
        self._copies = [
            (request[:, target.offset : target.end], observations[:, source.offset : source.end])
            for source, target in zip(schema.sources, schema.columns, strict=False)
        ]
        noise = schema.columns[-1].view(request)
        self._noise, self._kept = noise[:, : schema.step_noise], noise[:, schema.step_noise :]
        self._kept[:] = self._normal(self._kept.shape)
        mask = schema.layout.action_info_column(UNAVAILABLE)
        self._unavailable = mask.view(observations) if mask else None
        self._random = False

    def begin_episodes(self, which: Array) -> None:
        """Draw anew the noise that lasts for an episode. No request may be pending."""
        if self._kept.shape[1] and self._arrays.maybe(which):
            self._arrays.put_where(self._kept, which[:, None], self._normal(self._kept.shape))

    def ask(self, *, random: bool) -> None:
        self._random = random
        if not random:
            for target, source in self._copies:
                target[:] = source
            self._noise[:] = self._normal(self._noise.shape)
            if self._bridged:
                self._slot.arrays.put(self._slot.request, self._request)
            self._slot.ask()

    def take(self) -> tuple[Array, int] | None:
        """New `[N, d]` actions as a policy gives them, and its version; None until it has."""
        arrays = self._arrays
        if self._random:
            drawn = self._actions.random(self._uniform, len(self._request), self._unavailable)
            return arrays.adopt(drawn, "float32"), RANDOM
        version = self._slot.answer()
        return None if version is None else (arrays.copy(arrays.adopt(self._slot.actions)), version)
