"""SAC, with faults that a compiler, a CUDA graph or a supervisor has to meet."""

import dataclasses
import itertools
import multiprocessing
import time
from pathlib import Path

import torch
from torch._subclasses import FakeTensor

from slipring.algorithms.sac import Sac


def _with_reward(batch, reward):
    return dataclasses.replace(batch, reward=reward)


class Uncompilable(Sac):
    def update(self, state, batch, noise):
        if isinstance(noise, FakeTensor):
            raise RuntimeError("the compiler has crashed")
        return super().update(state, batch, noise)


class Miscompiled(Sac):
    """Compiled, one small tensor is left as it was."""

    def update(self, state, batch, noise):
        result = super().update(state, batch, noise)
        if isinstance(noise, FakeTensor):
            del result.changed["adam.m.log_temperature"]
        return result


class ReadsAValue(Sac):
    """Also draws from the global generator, which a failed capture leaves unusable."""

    def update(self, state, batch, noise):
        reward = batch.reward / max(1.0, batch.reward.abs().max().item())
        return super().update(state, _with_reward(batch, reward), torch.randn_like(noise))


class CountsInPython(Sac):
    calls = itertools.count()

    def update(self, state, batch, noise):
        scale = 1 + next(self.calls) % 101
        return super().update(state, _with_reward(batch, scale * batch.reward), noise)


class DrawsItsOwnNoise(Sac):
    def update(self, state, batch, noise):
        return super().update(state, batch, torch.randn_like(noise))


class ActReadsAValue(Sac):
    def act(self, weights, observations, noise):
        return super().act(weights, observations / max(1, observations.abs().max().item()), noise)


class ActCountsInPython(Sac):
    calls = itertools.count()

    def act(self, weights, observations, noise):
        return super().act(weights, observations, noise) * 0.5 ** (next(self.calls) % 29)


class SlowToStart(Sac):
    def initial_state(self, generator):
        if multiprocessing.parent_process():
            time.sleep(4)
        return super().initial_state(generator)


class HangsOnce(Sac):
    """The first server to be asked 50 times hangs, and leaves the file `algo.kwargs.claim`."""

    asked = 0

    def act(self, weights, observations, noise):
        self.asked += 1
        claim = Path(self.config.kwargs["claim"])
        if self.asked == 50 and multiprocessing.parent_process() and not claim.exists():
            claim.touch()
            time.sleep(3600)
        return super().act(weights, observations, noise)


class KeepsTheOldWeights(Sac):
    def initial_state(self, generator):
        state = super().initial_state(generator)
        return state | {"old": torch.zeros_like(state["actor.0.bias"])}

    def update(self, state, batch, noise):
        result = super().update(state, batch, noise)
        return result._replace(changed=result.changed | {"old": state["actor.0.bias"]})
