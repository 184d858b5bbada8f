"""A collector's requests for actions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slipring.data.arrays import Array, Arrays
from slipring.data.layout import UNAVAILABLE
from slipring.data.requests import AnswerSchema, RequestSchema
from slipring.envs.groups.protocol import Step
from slipring.inference.held_noise import HeldNoise
from slipring.ipc.inference_ring import RequestWriter
from slipring.policies.actions import ActionSpec

# The policy version of actions that were drawn at random.
RANDOM = -1


class Decision(NamedTuple):
    """One step's actions for N environments, and what came with them. The caller owns it all."""

    # `[N, d]`, as a policy gives them.
    action: Array
    # `[N, ...]` for each served extra.
    extras: Mapping[str, Array]
    # `[N, carry_size]`: what the policy was given. None if it has no carry.
    carry: Array | None
    # The updates behind the weights that acted.
    version: int


class InferenceClient:
    """The source of actions for one group of environments, one request at a time.

    Noise is drawn here and the carry is kept here. So the server has no state, and how it batches
    cannot change anyone's stream.
    """

    def __init__(
        self,
        slot: RequestWriter,
        requests: RequestSchema,
        answers: AnswerSchema,
        actions: ActionSpec,
        observations: Array,
        arrays: Arrays,
        generator: np.random.Generator,
    ) -> None:
        """`observations` is the packed `[N, bytes]` buffer that each `ask` reads."""
        self._slot, self._answers, self._actions, self._arrays = slot, answers, actions, arrays
        self._normal, self._uniform = (arrays.sampler(k, generator) for k in ("normal", "uniform"))
        # A host environment behind a device's ring packs its request here, and copies it once.
        self._bridged = arrays.device != slot.arrays.device
        request = arrays.zeros(slot.request.shape, "uint8") if self._bridged else slot.request
        self._request = request
        self._copies = [
            (request[:, target.offset : target.end], observations[:, source.offset : source.end])
            for source, target in zip(requests.sources, requests.columns, strict=False)
        ]
        floats = requests.columns[-1].view(request)
        self._noise = floats[:, : requests.step_noise]
        self._episode_noise = floats[:, requests.step_noise : requests.noise_size]
        self._episode_noise[:] = self._normal(self._episode_noise.shape)
        hold = requests.noise_hold
        self._held = HeldNoise(len(request), hold, arrays, self._uniform) if hold > 1 else None
        self._carry = floats[:, requests.noise_size :]
        # The slot may still hold that of a collector that was killed.
        self._carry[:] = 0
        mask = requests.layout.action_info_column(UNAVAILABLE)
        self._unavailable = mask.view(observations) if mask else None
        self._random, self._only_actions = False, answers.width == answers.action_size

    def begin_episodes(self, step: Step) -> None:
        """Renew what lasts for an episode, where `step` ended one. No request may be pending."""
        arrays, noise = self._arrays, self._episode_noise
        if noise.shape[1] and arrays.maybe(ended := step.terminated | step.truncated):
            arrays.put_where(noise, ended[:, None], self._normal(noise.shape))
        if self._answers.carry_size:
            arrays.put_where(self._carry, step.beginning[:, None], 0)

    def ask(self, *, random: bool) -> None:
        self._random = random
        if not random:
            for target, source in self._copies:
                target[:] = source
            if self._held:
                self._held.renew(self._noise, self._normal(self._noise.shape))
            else:
                self._noise[:] = self._normal(self._noise.shape)
            if self._bridged:
                self._slot.arrays.put(self._slot.request, self._request)
            self._slot.ask()

    def take(self) -> Decision | None:
        """The answer to the last `ask`, or None while it is pending."""
        arrays, schema, rows = self._arrays, self._answers, len(self._request)
        if self._random:
            answers, version = arrays.zeros((rows, schema.width), "float32"), RANDOM
            drawn = self._actions.random(self._uniform, rows, self._unavailable, arrays)
            answers[:, : schema.action_size] = drawn
        elif (served := self._slot.answer()) is None:
            return None
        else:
            answers, version = arrays.copy(arrays.adopt(self._slot.answers)), served
        if self._only_actions:
            return Decision(answers, {}, None, version)
        action, extras, next_carry = schema.split(answers)
        carry, self._carry[:] = arrays.copy(self._carry), next_carry
        return Decision(action, extras, carry, version)
