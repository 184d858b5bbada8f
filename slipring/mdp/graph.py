"""All of a task's components and combiners, as one function of tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slipring.mdp.combiners import combine_evaluations, combine_rewards, combine_terminations
from slipring.mdp.component import ComponentError, MdpComponent
from slipring.mdp.stateful import StatefulReward

KINDS = ("observation", "info", "reward", "termination", "evaluation")
# A term's kind and name.
Key = tuple[str, str]
Terms = dict[str, dict[str, Any]]


class Outputs(NamedTuple):
    """What a task's graph gives for one step of N environments."""

    observations: dict[str, Tensor]
    infos: dict[str, Tensor]
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    ended: Tensor
    # The mean of each logged value, in the order of `TaskGraph.logged`.
    means: Tensor
    # `[logged, N]`: the values themselves.
    values: Tensor


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A task's time limit and grace period."""

    max_episode_steps: int | None
    grace_steps: int


class TaskGraph:
    """A task's observations, reward and ends as one function, which can be compiled."""

    def __init__(self, terms: Terms, rules: Rules, device: torch.device) -> None:
        self._terms, self._rules = terms, rules
        every = {(kind, name): term for kind in KINDS for name, term in terms[kind].items()}
        self._inside = {k: t for k, t in every.items() if isinstance(t, MdpComponent) and t.compile}
        self.outside: dict[tuple[str, str], MdpComponent | StatefulReward] = {
            key: term for key, term in every.items() if key not in self._inside
        }
        # Each path, and a component that reads it.
        self.paths = {p: c for c in self._inside.values() for p in c.dynamic_vars.values()}
        self._constants = {key: c.constants_on(device) for key, c in self._inside.items()}
        self.tensors = {
            (key, parameter): value.contiguous()
            for key, constants in self._constants.items()
            for parameter, value in constants.items()
            if torch.is_tensor(value)
        }
        weights = [term.metadata.weight or 0.0 for term in terms["reward"].values()]
        # An input, so that a new weight needs no compile.
        self.weights = torch.tensor([*weights, 0.0], dtype=torch.float64, device=device)
        judged = [
            n for n, term in terms["evaluation"].items() if term.metadata.threshold is not None
        ]
        self.logged = [f"{kind}/{name}" for kind in KINDS[2:] for name in terms[kind]]
        self.logged += [f"failed/{name}" for name in judged] + ["failed"] * bool(judged)

    def __call__(
        self,
        *,
        steps: Tensor,
        regions: Tensor,
        weights: Tensor,
        fields: dict[str, Tensor],
        tensors: dict[tuple[Key, str], Tensor],
        outside: dict[Key, Tensor],
    ) -> tuple[Tensor, ...]:
        """Each dictionary has the keys of the attribute of its name; `fields` those of `paths`."""
        constants = {key: dict(own) for key, own in self._constants.items()}
        for (key, parameter), tensor in tensors.items():
            constants[key][parameter] = tensor
        found = dict(outside)
        for key, component in self._inside.items():
            arguments = {name: fields[path] for name, path in component.dynamic_vars.items()}
            found[key] = value = component.compute_func(**arguments, **constants[key])
            if not torch.is_tensor(value) or value.shape[:1] != steps.shape:
                raise ComponentError(f"{' '.join(key)} must return a tensor of [num_envs, ...]")
        values = {kind: {name: found[kind, name] for name in self._terms[kind]} for kind in KINDS}

        reward, parts = combine_rewards(
            self._terms["reward"],
            values["reward"],
            steps,
            grace_steps=self._rules.grace_steps,
            region_weights=regions if regions.ndim else None,
            weights={name: weights[index] for index, name in enumerate(values["reward"])},
        )
        terminated, truncated = combine_terminations(
            values["termination"], steps, max_episode_steps=self._rules.max_episode_steps
        )
        failed, failures = combine_evaluations(
            self._terms["evaluation"], values["evaluation"], steps
        )
        logged = [parts, values["termination"], values["evaluation"], failures]
        rows = [row.float() for group in logged for row in group.values()]
        rows += [failed.float()] * bool(failures)
        table = torch.stack(rows) if rows else reward.new_zeros(0, len(steps))
        # Copies, since a component may hand back a field that the next reset changes.
        shown = [as_observation(v).clone() for kind in KINDS[:2] for v in values[kind].values()]
        # As bytes: compiled code on a CPU takes longer to store booleans than to do all the rest.
        flags = (flag.to(torch.uint8) for flag in (terminated, truncated, terminated | truncated))
        return *shown, reward.clone(), *flags, table.mean(1), table

    def name(self, results: Sequence[Tensor]) -> Outputs:
        supply = iter(results)
        observations, infos = (dict(zip(self._terms[k], supply, strict=False)) for k in KINDS[:2])
        reward, terminated, truncated, ended, means, values = supply
        terminated, truncated, ended = (f.view(torch.bool) for f in (terminated, truncated, ended))
        return Outputs(observations, infos, reward, terminated, truncated, ended, means, values)


def as_observation(value: Tensor) -> Tensor:
    """A component's value in the type that observations have: uint8 or float32."""
    return value if value.dtype == torch.uint8 else value.float()


def as_terms(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A task's terms by name.

    Components may be given as the dictionaries that YAML holds.
    """
    return {
        name: MdpComponent.from_dict(term) if isinstance(term, Mapping) else term
        for name, term in (given or {}).items()
    }
