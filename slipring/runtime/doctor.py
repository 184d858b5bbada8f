"""What this machine offers a run, and whether an environment keeps to the protocol."""

import contextlib
import importlib.util
import os
import shutil
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from slipring.compiling.compiler import cache_folder
from slipring.configs import TrainingConfig
from slipring.data.arrays import HOST
from slipring.data.layout import UNAVAILABLE
from slipring.envs.protocol import EnvGroup
from slipring.envs.source import EnvSource, cause_of
from slipring.ipc.linux import usable_cores, usable_memory
from slipring.runtime import machine
from slipring.runtime.budget import size_text
from slipring.runtime.plan import Plan

OK, NOTE, FAULT = "ok", "note", "FAULT"
STEPS, SECONDS = 1100, 10.0
_EXTRAS = {
    "mujoco": "mujoco",
    "envpool": "envpool",
    "onnx": "onnxruntime",
    "plot": "matplotlib",
    "video": "imageio",
    "wandb": "wandb",
    "ray": "ray",
    "llvm": "llvmlite",
}


class Finding(NamedTuple):
    grade: str
    subject: str
    text: str


def examine_machine() -> Iterator[Finding]:
    defaults = TrainingConfig()
    yield Finding(OK, "cores", f"{usable_cores()} usable, of {os.cpu_count()}")
    yield Finding(OK, "memory", size_text(usable_memory()))
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Finding(OK, "compiler", f"{compiler}; builds are kept in {cache_folder()}")
    else:
        lack = "Python.h" if compiler else "g++"
        yield Finding(
            NOTE, "compiler", f"no {lack}, so updates run eagerly, at about half the speed"
        )
    (device,) = machine.learner_devices(defaults)
    yield Finding(OK, "precision", f"{machine.precision(defaults, device)} on {device}")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    names = ", ".join(f"{gpu.name} ({size_text(gpu.total_memory)})" for gpu in gpus)
    yield Finding(
        OK if gpus else NOTE, "GPU", names or f"none that torch {torch.__version__} can use"
    )
    extras = [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module)]
    yield Finding(OK, "extras", ", ".join(extras) or "none")


def examine_env(plan: Plan) -> Iterator[Finding]:
    """Two environments take random actions, through the same adapters as a collector's."""
    yield Finding(
        OK, "spaces", f"{plan.config.algo.name} can train it, in rows of {plan.schema.nbytes} bytes"
    )
    try:
        with contextlib.closing(plan.source.build(2, cost="cost" in plan.schema.fields)) as env:
            yield _seeding(env)
            yield from _stepping(env, plan.source, plan.config.algo.normalize_observations)
    except Exception as error:
        yield Finding(FAULT, "protocol", cause_of(error))


def _seeding(env: EnvGroup) -> Finding:
    first = env.reset(0).copy()
    if not np.array_equal(first, env.reset(0)):
        return Finding(
            NOTE, "seeds", "the same seed gives another start, so runs cannot be repeated"
        )
    return Finding(OK, "seeds", "the same seed gives the same start")


def _stepping(env: EnvGroup, source: EnvSource, normalized: bool) -> Iterator[Finding]:
    layout, uniform = source.layout, HOST.sampler("uniform", np.random.default_rng(0))
    observations, mask, to_env = env.reset(0), layout.offer(UNAVAILABLE), source.actions.mapping()
    floats = [leaf for leaf in layout.leaves if leaf.dtype.startswith("float")]
    spent = largest = 0.0
    steps = episodes = blind = 0
    while steps < STEPS and spent < SECONDS:
        drawn = source.actions.random(uniform, 2, mask.view(observations) if mask else None)
        began = time.monotonic()
        step = env.step(to_env(drawn))
        spent, steps, observations = spent + time.monotonic() - began, steps + 1, step.observation
        seen = {
            f"observation {leaf.name!r}": leaf.view(np.vstack([step.outcome, observations]))
            for leaf in floats
        }
        for name, values in (seen | {"the reward": step.reward}).items():
            if not np.isfinite(values).all():
                yield Finding(FAULT, "values", f"{name} is not finite in step {steps}")
                return
        largest = max([largest, *(float(np.abs(values).max()) for values in seen.values())])
        episodes += int((step.terminated | step.truncated).sum())
        blind += 0 if step.blind is None else int(step.blind.sum())
    yield Finding(
        OK, "steps", f"{2 * steps:,} with the right shapes, at {2 * steps / spent:,.0f} a second"
    )
    if largest > 100 and not normalized:
        yield Finding(
            NOTE, "values", f"observations reach {largest:,.0f}; set algo.normalize_observations"
        )
    if not episodes:
        yield Finding(NOTE, "episodes", f"none ended in {steps:,} steps; is there a time limit?")
    elif blind:
        yield Finding(
            NOTE,
            "episodes",
            f"{blind} of {episodes} were cut off with no last observation, and lose a step",
        )
    else:
        yield Finding(OK, "episodes", f"{episodes} ended")
