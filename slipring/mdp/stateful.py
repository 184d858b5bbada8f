"""Rewards that keep state for each environment, and the view that they look through."""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from slipring.mdp.component import ComponentError, MdpComponent
from slipring.mdp.metadata import KEYS, Metadata
from slipring.mdp.paths import FieldPath, resolve


class ObservationView:
    """One moment of a task. `view[name]` computes a named observation, or reads a path, once."""

    def __init__(self, context: Any, observations: Mapping[str, MdpComponent]) -> None:
        self._context, self._observations = context, observations
        self._known: dict[str, Tensor] = {}

    def __getitem__(self, key: str | FieldPath) -> Tensor:
        if (name := str(key)) not in self._known:
            try:
                component = self._observations.get(name)
                value = (
                    component.compute(self._context) if component else resolve(self._context, name)
                )
            except AttributeError as error:
                known = ", ".join(self._observations)
                raise KeyError(f"{name} is no observation ({known}) or field: {error}") from error
            self._known[name] = torch.as_tensor(value)
        return self._known[name]


class StatefulReward(abc.ABC):
    """A reward that keeps state for each environment.

    Its keywords are metadata, as a component's are. The weight is 1 unless given.
    """

    def __init__(self, **metadata: Any) -> None:
        self._given: dict[str, Any] = {"weight": 1.0}
        self.set_params(metadata)
        self._view: ObservationView | None = None

    def set_params(self, changes: Mapping[str, Any]) -> None:
        try:
            if unknown := changes.keys() - KEYS:
                raise ValueError(f"it has no parameter {min(unknown)!r}")
            self._given |= changes
            self.metadata = Metadata.parse(self._given)
        except ValueError as error:
            raise ComponentError(f"{type(self).__name__}: {error}") from None

    @abc.abstractmethod
    def reset(self, benchmark: Tensor, observation_view: ObservationView, mask: Tensor) -> None:
        """The environments in `mask` begin an episode, on the problems that `benchmark` numbers."""

    @abc.abstractmethod
    def update(self, observation_view: ObservationView) -> Tensor:
        """Move on by a step, and return its `[N]` rewards."""

    def __call__(self, observation_view: ObservationView) -> Tensor:
        """The reward for the step that the view shows. Asking again changes nothing."""
        if observation_view is not self._view:
            self._view, self._value = observation_view, self.update(observation_view)
        return self._value


class CostReduction(StatefulReward):
    """The reward that is the fall, in the step, of the observation named `cost`."""

    def __init__(self, cost: str | FieldPath, **metadata: Any) -> None:
        super().__init__(**metadata)
        self.cost = str(cost)
        self._previous: Tensor | None = None

    def _cost(self, view: ObservationView, name: str | None = None) -> Tensor:
        # A copy, exact for any count below 2**53.
        return view[name or self.cost].to(torch.float64, copy=True).flatten()

    def reset(self, benchmark: Tensor, observation_view: ObservationView, mask: Tensor) -> None:
        cost = self._cost(observation_view)
        self._previous = cost if self._previous is None else torch.where(mask, cost, self._previous)

    def update(self, observation_view: ObservationView) -> Tensor:
        assert self._previous is not None, "reset comes first"
        previous, self._previous = self._previous, self._cost(observation_view)
        return previous - self._previous


class NormalizedCostReduction(CostReduction):
    """A cost reduction over the episode's first cost, or where that is zero over 1.

    The denominator is kept until the environment's benchmark changes.
    """

    _benchmark: Tensor | None = None

    def denominator(self, view: ObservationView) -> Tensor:
        first = self._cost(view)
        return torch.where(first == 0, 1.0, first)

    def reset(self, benchmark: Tensor, observation_view: ObservationView, mask: Tensor) -> None:
        super().reset(benchmark, observation_view, mask)
        if self._benchmark is None:
            self._benchmark, self._over = benchmark.clone(), self.denominator(observation_view)
            return
        changed = mask & (benchmark != self._benchmark)
        # On a GPU, asking would cost more than computing.
        if not changed.is_cpu or changed.any():
            self._over = torch.where(changed, self.denominator(observation_view), self._over)
            self._benchmark = torch.where(changed, benchmark, self._benchmark)

    def update(self, observation_view: ObservationView) -> Tensor:
        return super().update(observation_view) / self._over


class BaselineImprovement(NormalizedCostReduction):
    """A cost reduction over what a baseline gains, so an episode that matches it sums to 1."""

    def __init__(
        self, cost: str | FieldPath, baseline: str | FieldPath, floor: float = 1.0, **metadata: Any
    ) -> None:
        self.baseline = str(baseline)
        super().__init__(cost, floor=floor, **metadata)

    def set_params(self, changes: Mapping[str, Any]) -> None:
        if "floor" in changes:
            self.floor = changes["floor"]
            if not (isinstance(self.floor, int | float) and self.floor > 0):
                raise ComponentError(f"BaselineImprovement: floor is {self.floor!r}, not above 0")
        super().set_params({key: value for key, value in changes.items() if key != "floor"})

    def denominator(self, view: ObservationView) -> Tensor:
        return (self._cost(view) - self._cost(view, self.baseline)).clamp(min=self.floor)
