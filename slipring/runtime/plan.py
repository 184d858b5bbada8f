"""A config resolved once, against its environment and this machine."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from slipring.algorithms import Algorithm, make_algorithm
from slipring.configs import (
    Config,
    ConfigError,
    InferencePlacement,
    RuntimeSettings,
    resolve_inference_placement,
    resolve_runtime_settings,
)
from slipring.data.schema import RowSchema
from slipring.envs.source import EnvSource, probe
from slipring.ipc.channels import Channels
from slipring.ipc.linux import usable_cores, usable_memory
from slipring.runtime import machine
from slipring.runtime.budget import PLAIN_PROCESS, TORCH_PROCESS, Expense, check_budget


@dataclass(frozen=True, kw_only=True)
class Plan:
    # With the algorithm and its defaults filled in.
    config: Config
    settings: RuntimeSettings
    placement: InferencePlacement
    source: EnvSource
    schema: RowSchema
    algorithm: Algorithm
    policy_shapes: dict[str, tuple[int, ...]]
    precision: str
    compile: bool
    cores: int
    num_collectors: int
    learner_threads: int
    inference_host: str
    budget: tuple[Expense, ...]

    def allocate(self) -> Channels:
        layout = self.schema.layout
        return Channels(
            self.settings,
            num_collectors=self.num_collectors,
            request_size=layout.width(layout.actor) + self.algorithm.act_noise,
            action_size=self.schema.action_size,
            row_bytes=self.schema.nbytes,
            policy_size=sum(math.prod(shape) for shape in self.policy_shapes.values()),
        )

    def stored(self) -> dict[str, Any]:
        """What a checkpoint needs, to be read without the environment."""
        return {
            "config": dataclasses.asdict(self.config),
            "schema": dataclasses.asdict(self.schema),
            "action_bounds": dataclasses.asdict(self.source.bounds),
        }


def make_plan(config: Config) -> Plan:
    """Raises `ConfigError` for anything that could not run. Starts no process."""
    training, cores = config.training, usable_cores()
    device = machine.learner_device(training)
    precision, compiles = machine.precision(training, device), machine.compiles(training)
    source = probe(config.env, config.algo)
    placement = _place(config, device, source.device)
    collectors = machine.num_collectors(training, config.algo.num_envs, cores, source.device)

    algo = dataclasses.replace(config.algo, name="sac")
    algorithm = make_algorithm(algo, source.layout, source.bounds.size, precision)
    schema = RowSchema(
        layout=source.layout, action_size=source.bounds.size, fields=algorithm.fields
    )
    settings = resolve_runtime_settings(
        config,
        algo_name=algo.name,
        num_envs=algo.num_envs,
        ingress_rows_limit=usable_memory() // (collectors * schema.nbytes),
    )
    algo = dataclasses.replace(
        algo, batch_size=settings.batch_size, updates_per_step=settings.updates_per_step
    )
    config = dataclasses.replace(config, algo=algo)
    host = training.inference_host
    if host == "auto":
        host = "process" if device == "cpu" else "thread"

    budget = _budget(config, settings, algorithm, schema.nbytes, collectors, device, host)
    check_budget(budget)
    policy = algorithm.policy_weights(algorithm.initial_state(torch.Generator()))
    work, ratio = algorithm.work(settings.batch_size), settings.updates_per_step / algo.num_envs
    return Plan(
        config=config,
        settings=settings,
        placement=placement,
        source=source,
        schema=schema,
        algorithm=algorithm,
        policy_shapes={name: tuple(tensor.shape) for name, tensor in policy.items()},
        precision=precision,
        compile=compiles,
        cores=cores,
        num_collectors=collectors,
        learner_threads=machine.learner_threads(cores, collectors, device, work, ratio),
        inference_host=host,
        budget=budget,
    )


def _place(config: Config, device: str, env_device: str) -> InferencePlacement:
    placement = resolve_inference_placement(
        learner_device=device,
        env_device=env_device,
        requested=config.training.collector_tensor_device,
        allow_cpu_carrier=config.training.allow_cpu_carrier,
    )
    if placement.ring_device != "cpu":
        raise ConfigError(
            "training.collector_tensor_device",
            "this placement needs rings in CUDA memory, which Slipring does not have; set it to "
            "cpu, with training.allow_cpu_carrier=true for a CUDA environment",
        )
    return placement


def _budget(
    config: Config,
    settings: RuntimeSettings,
    algorithm: Algorithm,
    row_bytes: int,
    collectors: int,
    device: str,
    host: str,
) -> tuple[Expense, ...]:
    networks = algorithm.memory(0)
    batch = algorithm.memory(settings.batch_size) - networks + settings.batch_size * row_bytes
    ingress = collectors * settings.replay_ingress_depth * settings.replay_ingress_slot_rows
    windows = config.algo.num_envs * (config.algo.n_step + 3)
    processes = (2 + (host == "process")) * TORCH_PROCESS + collectors * PLAIN_PROCESS
    if config.training.mode == "serial":
        processes = TORCH_PROCESS
    rows = [
        ("the replay", config.algo.replay_capacity * row_bytes, device, "algo.replay_capacity"),
        ("the networks' state", networks, device, "algo.hidden_sizes"),
        ("one update", batch, device, "algo.batch_size"),
        ("the ingress", ingress * row_bytes, "cpu", "training.replay_ingress_slot_rows"),
        ("collectors' data", windows * row_bytes, "cpu", "algo.num_envs"),
        ("the processes' code", processes, "cpu", "training.num_collectors"),
    ]
    return tuple(Expense(name=n, nbytes=b, device=d, key=k) for n, b, d, k in rows)
