"""What an algorithm declares, as the specs that size the rings and the replay."""

import dataclasses
from functools import partial

import torch

from slipring.algorithms.algorithm import Algorithm
from slipring.algorithms.recurrence import act_with_memory
from slipring.configs import ConfigError
from slipring.data.fields import FIELDS, RowField, Source, standard_fields
from slipring.data.requests import AnswerSchema, RequestSchema
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors
from slipring.policies.spec import PolicySpec

_REQUIRED = ("state", "action", "reward")


def row_schema(algorithm: Algorithm) -> RowSchema:
    """The layout of an algorithm's replay rows. Raises `ConfigError` for unusable fields."""
    fields = tuple(_declaration(algorithm, field) for field in algorithm.fields)
    if algorithm.config.her_goals:
        fields += (RowField("relabelled", Source.RELABELLED, dtype="bool"),)
    names = [field.name for field in fields]
    if len(set(names)) < len(names) or not set(_REQUIRED) <= set(names):
        cause = f"its fields must include {', '.join(_REQUIRED)}, and none twice: {names}"
        raise ConfigError("algo.name", cause)
    return RowSchema(layout=algorithm.layout, action_size=algorithm.actions.size, fields=fields)


def _declaration(algorithm: Algorithm, field: str | RowField) -> RowField:
    if isinstance(field, RowField):
        shape = (algorithm.carry_size,) if field.source is Source.CARRY else tuple(field.shape)
        return dataclasses.replace(field, shape=shape)
    if field not in FIELDS:
        raise ConfigError("algo.name", f"{field!r} is not a standard field; declare a RowField")
    (standard,) = standard_fields([field])
    if standard.source is Source.BERNOULLI:
        config = algorithm.config
        return dataclasses.replace(standard, shape=(config.heads,), value=config.head_probability)
    return standard


def policy_spec(algorithm: Algorithm) -> PolicySpec:
    """The policy of an algorithm, without weights."""
    served, carry = row_schema(algorithm).fields_from(Source.SERVED), algorithm.carry_size
    layer = algorithm.recurrent
    return PolicySpec(
        act=partial(act_with_memory, layer, algorithm.act) if layer else algorithm.act,
        initial_weights=partial(_initial_weights, algorithm),
        actions=algorithm.actions,
        requests=RequestSchema(
            layout=algorithm.layout,
            step_noise=algorithm.act_noise,
            episode_noise=algorithm.episode_noise,
            noise_hold=algorithm.config.noise_hold,
            carry_size=carry,
        ),
        answers=AnswerSchema(
            action_size=algorithm.actions.size,
            extras={field.name: field.shape for field in served},
            carry_size=carry,
        ),
    )


def _initial_weights(algorithm: Algorithm) -> Tensors:
    return algorithm.policy_weights(algorithm.initial_state(torch.Generator()))
