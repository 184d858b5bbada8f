"""How an algorithm acts, for every host of a policy: the server, evaluation and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from slipring.data.observations import flatten_leaves, network_input
from slipring.data.requests import AnswerSchema, RequestSchema
from slipring.data.tensors import Tensors
from slipring.policies.actions import ActionSpec


class Answer(NamedTuple):
    """What `Algorithm.act` returns, where that is more than the action."""

    # `[B, d]`.
    action: Tensor
    # `[B, *shape]` for each row field whose source is `Source.SERVED`, by its name.
    extras: Mapping[str, Tensor] = MappingProxyType({})
    # `[B, carry_size]`, which the episode's next call gets.
    carry: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """A policy without its weights: its function, and the layout of what goes in and out."""

    act: Callable[..., Tensor | Answer]
    initial_weights: Callable[[], Tensors]
    actions: ActionSpec
    requests: RequestSchema
    answers: AnswerSchema

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the weights, in their order on the weight board. Allocates the networks."""
        return {name: tuple(tensor.shape) for name, tensor in self.initial_weights().items()}

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        leaves: Sequence[Tensor],
        action_info: Mapping[str, Tensor],
        noise: Tensor | None,
        carry: Tensor | None,
    ) -> Answer:
        """Act on the actor's leaves. `carry` is ignored by a policy that has none."""
        keywords = {**action_info, "carry": carry} if self.answers.carry_size else action_info
        result = self.act(weights, network_input(self.requests.leaves, leaves), noise, **keywords)
        return result if isinstance(result, Answer) else Answer(result)

    def pack(self, answer: Answer) -> Tensor:
        """`answer` as `[B, answers.width]`."""
        schema = self.answers
        if not (schema.extras or schema.carry_size):
            return answer.action
        found = {**answer.extras, "carry": answer.carry}
        shapes = schema.extras | ({"carry": (schema.carry_size,)} if schema.carry_size else {})
        parts = [answer.action]
        for name, shape in shapes.items():
            value, expected = found.get(name), torch.Size((len(answer.action), *shape))
            if value is None or value.shape != expected:
                raise ValueError(f"act must return an Answer with {name} of shape {[*expected]}")
            parts.append(value)
        return flatten_leaves(parts)
