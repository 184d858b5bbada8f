"""Random streams that no two environments, runs or restarts share."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from slipring.data.fields import SERIAL_BITS

# Simulators take a seed as a signed 32-bit integer, and add an environment's index to it.
_SEED_RANGE = 2**31 - 2**20


def pair(first: int, second: int) -> int:
    """A number that no other two counts give, and that is small when they are."""
    return (first + second) * (first + second + 1) // 2 + second


@dataclass(frozen=True, kw_only=True)
class Seeds:
    """The streams of one life of one collector."""

    seed: int
    # How often the run was resumed, and how often this collector was replaced since.
    launch: int
    epoch: int
    num_envs: int

    @classmethod
    def for_evaluation(cls, seed: int) -> "Seeds":
        """Those of a launch that no run reaches."""
        return cls(seed=seed, launch=2**31, epoch=0, num_envs=0)

    def for_env(self, index: int) -> int:
        """Consecutive within a launch, so all differ; launches start far apart, at a hash."""
        base = int(np.random.SeedSequence(self.seed, spawn_key=(self.launch,)).generate_state(1)[0])
        return (base + self.epoch * self.num_envs) % _SEED_RANGE + index

    def for_actions(self, index: int) -> np.random.Generator:
        return np.random.default_rng(self._sequence(0, index))

    def for_rows(self, index: int) -> np.random.Generator:
        return np.random.default_rng(self._sequence(2, index))

    def first_serials(self, first: int, count: int) -> np.ndarray:
        """For those environments. They start at random, so no life continues another's."""
        start = np.random.default_rng(self._sequence(3, first)).integers(2 ** (SERIAL_BITS - 1))
        return (np.arange(first, first + count) << SERIAL_BITS) + start

    def seed_globals(self, *key: int) -> None:
        """For environments that draw from a library's global generator."""
        python, numpy, tensors = self._sequence(1, *key).generate_state(3).tolist()
        random.seed(python)
        np.random.seed(numpy)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(tensors)

    def _sequence(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.launch, self.epoch, *key))


class GlobalGenerators:
    """The states of Python's, numpy's and torch's global generators, when this was made."""

    def __init__(self) -> None:
        import torch

        python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
        self._setters: list[Callable[[], None]] = [
            partial(random.setstate, python),
            partial(np.random.set_state, numpy),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if torch.cuda.is_initialized():
            self._setters.append(partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state()))

    def restore(self) -> None:
        for setter in self._setters:
            setter()
