"""Steps a second from collectors and a 256x256 policy, with no learner.

Beside it are TorchRL's collectors, and the limit: a bare loop a core, with the policy inline.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import torch

from benchmarks.report import parser, report
from benchmarks.systems import installed_peers
from slipring.configs.loader import load_config
from slipring.data.tensors import flatten
from slipring.ipc.control import Inbox
from slipring.ipc.ingress import IngressReader
from slipring.ipc.records import Failure
from slipring.ipc.weight_board import WeightWriter
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.plan import make_plan
from slipring.runtime.process import Process

# Task, collectors, environments in each, and the batched backends that have it.
WORKLOADS = [
    ("Pendulum-v1", 2, 64, ["envpool", "tensor"]),
    ("HalfCheetah-v5", 2, 64, ["envpool", "mujoco"]),
    ("Pendulum-v1", 8, 1, []),
]


def plan_for(task, collectors, envs, backend="gymnasium"):
    training = {"num_collectors": collectors, "device": "cpu", "compile": True}
    tree = {
        "env": {"id": task, "backend": backend},
        "algo": {"name": "sac", "num_envs": collectors * envs},
        "training": training,
    }
    return make_plan(load_config(tree))


def initial_policy(plan):
    return plan.server.policy.initial_weights()


def slipring_rate(plan, seconds):
    """This process stands in for the learner: it grants endless credit and discards the rows."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        channels = stack.enter_context(contextlib.closing(plan.allocate()))
        inbox = stack.enter_context(contextlib.closing(Inbox()))
        board = WeightWriter(channels.weights)
        board.draft()[:] = flatten(initial_policy(plan).values()).numpy()
        board.publish(0)
        channels.use_policy.array()[:], channels.credit.array()[:] = 1, 2**62
        jobs = Jobs(plan, channels, Machine(launch=0, run_dir=folder))
        for job in (
            jobs.server(),
            *(jobs.collector(i, 0) for i in range(plan.topology.num_collectors)),
        ):
            stack.callback(Process([job], inbox.address, 0, folder / "log").end)
        rings = list(map(IngressReader, channels.ingress, channels.collector_bells))

        def drain(until):
            began, steps, listened = time.monotonic(), sum(ring.steps for ring in rings), 0.0
            while not until(elapsed := time.monotonic() - began):
                channels.learner_bell.wait(0.1)
                for ring in rings:
                    while (slot := ring.peek()) is not None:
                        ring.release(slot)
                if elapsed > listened:
                    listened = elapsed + 0.1
                    for message in inbox.receive():
                        if isinstance(message.record, Failure):
                            raise RuntimeError(message.record.traceback)
            return (sum(ring.steps for ring in rings) - steps) / (time.monotonic() - began)

        drain(lambda _: all(ring.steps for ring in rings))
        return drain(lambda elapsed: elapsed > seconds)


def bare_loop(task, envs, seconds, barrier):
    torch.set_num_threads(1)
    plan = plan_for(task, 1, envs)
    weights = initial_policy(plan)
    env = gymnasium.make_vec(task, envs, "sync", disable_env_checker=True)
    observations, steps = env.reset(seed=0)[0], 0
    to_env = plan.source.actions.mapping()
    barrier.wait()
    began = time.monotonic()
    with torch.inference_mode():
        while time.monotonic() - began < seconds:
            noise = torch.randn(envs, plan.algorithm.act_noise)
            actions = plan.algorithm.act(weights, torch.from_numpy(observations).float(), noise)
            observations = env.step(to_env(actions.numpy()))[0]
            steps += envs
    return steps / (time.monotonic() - began)


def bare_rate(task, loops, envs, seconds):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(loops) as pool:
        calls = [(task, envs, seconds, manager.Barrier(loops))] * loops
        return sum(pool.starmap(bare_loop, calls, chunksize=1))


def torchrl_rate(*settings):
    command = [sys.executable, "-m", "benchmarks.peers.torchrl_collect", *map(str, settings)]
    return float(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]
    )


def main():
    options = parser("collection", __doc__)
    options.add_argument("--seconds", type=float, default=4)
    options.add_argument("--rounds", type=int, default=3)
    arguments, rows = options.parse_args(), []
    for task, collectors, envs, backends in WORKLOADS:
        plan = partial(plan_for, task, collectors, envs)
        systems = {"slipring": partial(slipring_rate, plan())}
        if envs > 1:
            for backend in backends:
                systems[f"slipring + {backend}"] = partial(slipring_rate, plan(backend=backend))
            systems["bare loops"] = partial(bare_rate, task, collectors, envs)
        if "torchrl" in installed_peers():
            systems["torchrl"] = partial(torchrl_rate, task, collectors, envs)
        rounds = [
            {name: rate(arguments.seconds) for name, rate in systems.items()}
            for _ in range(arguments.rounds)
        ]
        for name in systems:
            median = statistics.median(rates[name] for rates in rounds)
            sizes = f"{collectors} x {envs}"
            rows.append({"task": task, "environments": sizes, "system": name, "steps/s": median})
    report(rows, arguments.out)


if __name__ == "__main__":
    main()
