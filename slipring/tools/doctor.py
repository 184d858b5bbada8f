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
from slipring.envs.groups.checked import BadStep, BadStepsError, CheckedGroup
from slipring.envs.source import EnvSource, cause_of
from slipring.ipc.linux import usable_cores, usable_memory
from slipring.runtime import topology
from slipring.runtime.budget import size_text
from slipring.runtime.plan import Plan

OK, NOTE, FAULT = "ok", "note", "FAULT"
STEPS, SECONDS = 1100, 10.0
_EXTRAS = {
    "mujoco": "mujoco",
    "envpool": "envpool",
    "atari": "ale_py",
    "onnx": "onnxruntime",
    "plot": "matplotlib",
    "video": "imageio",
    "wandb": "wandb",
    "ray": "ray",
    "llvm": "llvmlite",
}


class Finding(NamedTuple):
    """One line of the doctor's report."""

    grade: str
    subject: str
    text: str


def examine_machine() -> Iterator[Finding]:
    """The findings on this machine's cores, memory, compiler and GPU."""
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
    (device,) = topology.learner_devices(defaults)
    yield Finding(OK, "precision", f"{topology.precision(defaults, device)} on {device}")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    names = ", ".join(f"{gpu.name} ({size_text(gpu.total_memory)})" for gpu in gpus)
    yield Finding(
        OK if gpus else NOTE, "GPU", names or f"none that torch {torch.__version__} can use"
    )
    extras = [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module)]
    yield Finding(OK, "extras", ", ".join(extras) or "none")


def examine_env(plan: Plan) -> Iterator[Finding]:
    """The findings on a plan's environment.

    Up to two environments take random actions, through the same checks as a collector's.
    """
    yield Finding(
        OK, "spaces", f"{plan.config.algo.name} can train it, in rows of {plan.schema.nbytes} bytes"
    )
    count, bad_steps = min(2, plan.topology.envs_per_process), list[BadStep]()
    try:
        built = plan.source.build(
            count, signals=plan.schema.info_keys, on_bad_step=bad_steps.append
        )
        with contextlib.closing(built) as env:
            yield _seeding(env)
            yield from _stepping(env, plan.source, plan.config.algo.normalize_observations is True)
    except BadStepsError:
        pass
    except Exception as error:
        yield Finding(FAULT, "protocol", cause_of(error))
    if bad_steps:
        first, count = bad_steps[0], len(bad_steps)
        cause = cause_of(first.error) if first.error else first.cause
        subject = "protocol" if first.error else "values"
        yield Finding(FAULT, subject, f"{cause}; {count} bad step{'s' * (count > 1)} in all")


def _seeding(env: CheckedGroup) -> Finding:
    first = env.reset(0).copy()
    if not np.array_equal(first, env.reset(0)):
        return Finding(
            NOTE, "seeds", "the same seed gives another start, so runs cannot be repeated"
        )
    return Finding(OK, "seeds", "the same seed gives the same start")


def _stepping(env: CheckedGroup, source: EnvSource, normalized: bool) -> Iterator[Finding]:
    layout, uniform = source.layout, HOST.sampler("uniform", np.random.default_rng(0))
    observations, mask, to_env = (
        env.reset(0),
        layout.action_info_column(UNAVAILABLE),
        source.actions.mapping(),
    )
    read = [layout.leaves[index] for index in {*layout.actor, *layout.critic}]
    count, floats = len(observations), [leaf for leaf in read if leaf.dtype.startswith("float")]
    spent = largest = 0.0
    steps = episodes = missing_final_obs = 0
    while steps < STEPS and spent < SECONDS:
        drawn = source.actions.random(uniform, count, mask.view(observations) if mask else None)
        began = time.monotonic()
        step = env.step(to_env(drawn))
        spent, steps, observations = spent + time.monotonic() - began, steps + 1, step.observation
        largest = max([largest, *(float(np.abs(leaf.view(observations)).max()) for leaf in floats)])
        episodes += int(step.over.sum())
        missing_final_obs += (
            0 if step.missing_final_obs is None else int((step.missing_final_obs & step.over).sum())
        )
    yield Finding(
        OK,
        "steps",
        f"{count * steps:,} with the right shapes, at {count * steps / spent:,.0f} a second",
    )
    if largest > 100 and not normalized:
        yield Finding(
            NOTE, "values", f"observations reach {largest:,.0f}; set algo.normalize_observations"
        )
    if not episodes:
        yield Finding(NOTE, "episodes", f"none ended in {steps:,} steps; is there a time limit?")
    elif missing_final_obs:
        yield Finding(
            NOTE,
            "episodes",
            f"{missing_final_obs} of {episodes} ended with no last observation, and lose a step",
        )
    else:
        yield Finding(OK, "episodes", f"{episodes} ended")
