"""A config resolved once, against its environment and this topology."""

import dataclasses
import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import torch

from slipring.algorithms import Algorithm, default_name, make_algorithm
from slipring.configs import (
    AlgoConfig,
    Config,
    ConfigError,
    InferencePlacement,
    RuntimeSettings,
    TrainingConfig,
    resolve_inference_placement,
    resolve_runtime_settings,
)
from slipring.configs.schema import check_keys_apply
from slipring.configs.stored import as_json, exact_kwargs
from slipring.data.layout import ObservationLayout
from slipring.data.requests import RequestSchema
from slipring.data.schema import RowSchema
from slipring.envs.source import EnvSource, probe
from slipring.ipc.channels import Channels, Sizes, split_evenly
from slipring.ipc.device_memory import DeviceMemory
from slipring.ipc.linux import usable_cores, usable_memory
from slipring.ipc.pacing import LEAD
from slipring.runtime import topology
from slipring.runtime.budget import BudgetItem, expenses, overdraft, room_for
from slipring.runtime.cluster.survey import choose_nodes
from slipring.storage import stored_env
from slipring.storage.initial_replay import InitialReplay


@dataclass(frozen=True, kw_only=True)
class Plan:
    # With the algorithm and its defaults filled in.
    config: Config
    settings: RuntimeSettings
    placement: InferencePlacement
    source: EnvSource
    schema: RowSchema
    requests: RequestSchema
    # How far back the replay looks for an image that it holds already; None stores whole rows.
    frame_reach: int | None
    initial_replay: InitialReplay | None
    algorithm: Algorithm
    policy_shapes: dict[str, tuple[int, ...]]
    precision: str
    compile: bool
    cores: int
    # On a cluster: the nodes, each of which is one collector to the learner, and their CPUs.
    num_collectors: int
    node_cpus: int | None
    learner_devices: tuple[str, ...]
    learner_threads: int
    # A `process`, a `thread` of the learner, or the cluster's `nodes`.
    inference_host: str
    budget: tuple[BudgetItem, ...] = ()
    # The bytes that each device offers, and the disk.
    memory: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        return Sizes(
            request_bytes=self.requests.nbytes,
            action_size=self.schema.action_size,
            row_bytes=self.schema.nbytes,
            policy_size=sum(math.prod(shape) for shape in self.policy_shapes.values()),
        )

    @property
    def envs_per_process(self) -> int:
        """The most that one collector has."""
        envs = -(-self.config.algo.num_envs // self.num_collectors)
        if self.node_cpus is None:
            return envs
        return -(-envs // topology.node_collectors(self.config.training, envs, self.node_cpus))

    def allocate(self) -> Channels:
        device = self.placement.ring_device
        return Channels(
            self.settings,
            self.sizes,
            split_evenly(self.settings.num_envs, self.num_collectors),
            memory=None if device == "cpu" else DeviceMemory(device),
            relayed=self.node_cpus is not None,
        )

    def stored(self) -> dict[str, Any]:
        """What a checkpoint needs, to be read without the environment."""
        return {
            "config": as_json(self.config),
            "kwargs": exact_kwargs(self.config),
            "envs_per_process": self.envs_per_process,
            **stored_env.manifest_entries(self.source),
            "schema": dataclasses.asdict(self.schema),
            "actions": dataclasses.asdict(self.source.actions),
            "components": self.source.components,
        }


class BudgetError(ConfigError):
    """A plan that the machine has too little memory or disk for."""

    plan: Plan


def make_plan(config: Config, trained: ObservationLayout | None = None) -> Plan:
    """Raises `ConfigError` for anything that could not run. Starts no worker.

    A run that is resumed goes on reading observations as it was `trained` to.
    """
    training, cores = config.training, usable_cores()
    devices = topology.learner_devices(training)
    precision = topology.precision(training, devices[0])
    compiles = topology.compiles(training, devices[0])
    source = dataclasses.replace(
        probe(config.env, config.algo), max_bad_share=training.max_bad_share
    )
    if trained is None:
        _check_observations(config.algo, source)
    elif source.layout.can_be_read_as(trained):
        source = dataclasses.replace(source, layout=trained)
    if source.components:
        source = dataclasses.replace(source, compile=topology.compiles(training, source.device))
    given, config = config, dataclasses.replace(config, algo=_fill_in(config, source))
    algo = config.algo
    _check_together(config, source)
    placement = resolve_inference_placement(
        learner_device=devices[0],
        env_device=source.device,
        requested=training.collector_tensor_device,
        allow_cpu_carrier=training.allow_cpu_carrier,
    )
    host, node_cpus = training.inference_host, None
    if config.cluster.address:
        (collectors, node_cpus), host = choose_nodes(config.cluster, algo.num_envs), "nodes"
    else:
        collectors = topology.num_collectors(training, algo.num_envs, cores, source.device)
    if source.one_per_process:
        _check_one_per_process(training, collectors)
    if host == "auto":
        host = "process" if devices[0] == "cpu" else "thread"

    algorithm = make_algorithm(algo, source.layout, source.actions, precision)
    layout, size = source.layout, source.actions.size
    schema = RowSchema(layout=layout, action_size=size, fields=algorithm.fields, heads=algo.heads)
    settings = resolve_runtime_settings(
        given,
        algo_name=algo.name,
        num_envs=algo.num_envs,
        ingress_rows_limit=usable_memory() // (collectors * schema.nbytes),
    )
    # A state arrives within two rounds and a window of the row that had it as its next.
    reach = 2 * algo.num_envs * (2 * LEAD + algo.n_step + 1)
    images = algo.encoder != "flat" and layout.has_image(range(len(layout.leaves)))
    frames = images and "next_state" in schema.fields
    work, ratio = algorithm.work(settings.batch_size), settings.updates_per_step / algo.num_envs
    local = 0 if node_cpus else collectors
    threads = topology.learner_threads(cores, local, devices[0], work, ratio)
    plan = Plan(
        config=config,
        settings=settings,
        placement=placement,
        source=source,
        schema=schema,
        requests=RequestSchema(
            layout=layout, step_noise=algorithm.act_noise, episode_noise=algorithm.episode_noise
        ),
        frame_reach=reach if frames and len(devices) == 1 else None,
        initial_replay=InitialReplay.of(config, schema, source.actions),
        algorithm=algorithm,
        policy_shapes={},
        precision=precision,
        compile=compiles,
        cores=cores,
        num_collectors=collectors,
        node_cpus=node_cpus,
        learner_devices=devices,
        learner_threads=max(1, threads // len(devices)),
        inference_host=host,
    )
    # Before the networks are made, which may be what is too large.
    budget = expenses(plan)
    plan = dataclasses.replace(plan, budget=budget, memory=room_for(budget, training.run_dir))
    if found := overdraft(budget, plan.memory):
        error = BudgetError(*found)
        error.plan = plan
        raise error
    policy = algorithm.policy_weights(algorithm.initial_state(torch.Generator()))
    shapes = {name: tuple(tensor.shape) for name, tensor in policy.items()}
    return dataclasses.replace(plan, policy_shapes=shapes)


def _fill_in(config: Config, source: EnvSource) -> AlgoConfig:
    algo, layout = config.algo, source.layout
    name = default_name(source.actions) if algo.name == "auto" else algo.name
    check_keys_apply(dataclasses.replace(algo, name=name))
    settings = resolve_runtime_settings(config, algo_name=name, num_envs=algo.num_envs)
    suited = "conv" if layout.has_image({*layout.actor, *layout.critic}) else "flat"
    return dataclasses.replace(
        algo,
        name=name,
        encoder=suited if algo.encoder == "auto" else algo.encoder,
        batch_size=settings.batch_size,
        updates_per_step=settings.updates_per_step,
    )


def _check_observations(algo: AlgoConfig, source: EnvSource) -> None:
    layout = source.layout
    if source.normalizes:
        raise ConfigError(
            "env",
            "a NormalizeObservation wrapper keeps statistics that the policy would be saved "
            "without; remove it, and set algo.normalize_observations: true",
        )
    if algo.encoder == "conv" and not layout.has_image({*layout.actor, *layout.critic}):
        shapes = ", ".join(f"{leaf.name} {list(leaf.shape)}" for leaf in layout.leaves)
        raise ConfigError("algo.encoder", f"conv needs an image or a board, and there is: {shapes}")


def _check_one_per_process(training: TrainingConfig, collectors: int) -> None:
    cause = "Isaac Sim starts only once in a process"
    if (training.inference_slot_capacity or 1) > 1:
        raise ConfigError("training.inference_slot_capacity", f"must be 1: {cause}")
    if training.mode == "serial" and (collectors > 1 or training.eval_interval):
        raise ConfigError("training.mode", f"serial allows one collector and no evaluator: {cause}")


def _check_together(config: Config, source: EnvSource) -> None:
    """Refuses keys that are each valid and do not go together."""
    algo, training, learners = config.algo, config.training, config.training.num_learners
    if (algo.batch_size or 0) % learners:
        raise ConfigError("algo.batch_size", f"must divide evenly among {learners} learners")
    if algo.replay_capacity < learners:
        raise ConfigError("algo.replay_capacity", f"leaves one of {learners} learners no row")
    if learners > 1 and training.mode == "serial":
        raise ConfigError("training.num_learners", "serial mode is one process, so one learner")
    if training.wandb_project and importlib.util.find_spec("wandb") is None:
        raise ConfigError("training.wandb_project", "needs Slipring's [wandb] extra")
    if config.cluster.address:
        if training.mode != "async":
            raise ConfigError("training.mode", "a cluster runs only in async mode")
        if source.device != "cpu" or training.collector_tensor_device == "cuda":
            raise ConfigError("cluster.address", "collector nodes step and serve on their CPUs")
