"""A config resolved once, against its environment and this machine."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipring.algorithms import (
    Algorithm,
    make_algorithm,
)
from slipring.algorithms.defaults import fill_in
from slipring.algorithms.specs import policy_spec, row_schema
from slipring.collectors.group import CollectorSpec
from slipring.configs import (
    AlgoConfig,
    Config,
    InferencePlacement,
    RuntimeSettings,
    resolve_inference_placement,
    resolve_runtime_settings,
)
from slipring.configs.stored import as_json, exact_kwargs
from slipring.data.fields import Source
from slipring.data.layout import ObservationLayout
from slipring.data.schema import RowSchema
from slipring.data.stacking import Stacking
from slipring.data.tensors import flat_size
from slipring.envs.probe import probe
from slipring.envs.scoring import envs_for
from slipring.envs.source import EnvSource
from slipring.inference.evaluator import EvaluatorSpec
from slipring.inference.server import ServerSpec
from slipring.ipc.channels import Channels, Sizes, split_evenly
from slipring.ipc.device_memory import DeviceMemory
from slipring.ipc.linux import usable_memory
from slipring.ipc.pacing import LEAD, Pacing
from slipring.learner.frames import FrameStorage
from slipring.learner.learner import LearnerSpec
from slipring.learner.updater import UpdaterSpec
from slipring.learner.worker import LearnerWorkerSpec
from slipring.policies.spec import PolicySpec
from slipring.runtime import plan_checks
from slipring.runtime.schedule import pacing_of, passes_of
from slipring.runtime.topology import (
    Topology,
    compiles,
    compiles_in_background,
    learner_devices,
    make_topology,
    precision,
)
from slipring.storage import stored_env
from slipring.storage.checkpoints import Checkpoint
from slipring.storage.initial_replay import InitialReplay


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a run will be: its topology, and one spec for each role of worker."""

    # With the algorithm and its defaults filled in.
    config: Config
    settings: RuntimeSettings
    placement: InferencePlacement
    topology: Topology
    precision: str
    collector: CollectorSpec
    server: ServerSpec
    learner: LearnerWorkerSpec
    evaluator: EvaluatorSpec | None

    @property
    def source(self) -> EnvSource:
        return self.collector.source

    @property
    def schema(self) -> RowSchema:
        return self.collector.schema

    @property
    def algorithm(self) -> Algorithm:
        return self.learner.updater.algorithm

    @property
    def sizes(self) -> Sizes:
        """Those of the rings' payloads. Allocates the networks, so check the budget first."""
        policy = self.server.policy
        return Sizes(
            request_bytes=policy.requests.nbytes,
            answer_width=policy.answers.width,
            row_bytes=self.schema.nbytes,
            policy_size=flat_size(policy.shapes),
        )

    def allocate(self) -> Channels:
        device = self.placement.ring_device
        return Channels(
            self.settings,
            self.sizes,
            split_evenly(self.settings.num_envs, self.topology.num_collectors),
            memory=None if device == "cpu" else DeviceMemory(device),
            relayed=self.topology.node_cpus is not None,
        )


def make_plan(given: Config, resumed: Checkpoint | None = None) -> Plan:
    """The plan of a config. Raises `ConfigError` if it could not run. Starts no worker.

    A run that is `resumed` goes on reading observations as it was trained to.
    """
    training, devices = given.training, learner_devices(given.training)
    trained = resumed.schema.layout if resumed else None
    compile_update, source = compiles(training, devices[0]), _probe(given, trained)
    algo, defaults = fill_in(
        given.algo, source.layout, source.actions, len(devices), training.total_steps
    )
    config, dtype = dataclasses.replace(given, algo=algo), precision(training, devices[0])
    plan_checks.check_together(config, source)
    placement = resolve_inference_placement(
        learner_device=devices[0],
        env_device=source.device,
        requested=training.collector_tensor_device,
        allow_cpu_carrier=training.allow_cpu_carrier,
    )
    algorithm = make_algorithm(algo, source.layout, source.actions, dtype)
    schema, policy = row_schema(algorithm), policy_spec(algorithm)
    plan_checks.check_algorithm(config, algorithm)
    if algo.her_goals:
        plan_checks.check_hindsight(source, schema)
    pacing, passes = pacing_of(config, algorithm, resumed), passes_of(algorithm)
    size = algo.batch_size or algo.num_envs * algo.rollout_steps // algo.minibatches
    work, ratio = algorithm.work(size), pacing.updates_per_step if pacing.overlaps else None
    topology = make_topology(config, devices, source.device, work, ratio)
    if source.one_per_process:
        plan_checks.check_one_per_process(training, topology.num_collectors)
    if passes:
        defaults = {"batch_size": size, "updates_per_step": pacing.updates_per_step}
        # Three slots hold a collector's share of a rollout, so it need not wait for the learner.
        share = -(-algo.num_envs // topology.num_collectors) * (algo.rollout_steps + 1)
        defaults["replay_ingress_slot_rows"] = -(-share // 3)
    elif algo.her_goals:
        # An episode's relabelled rows all come at its end.
        defaults["replay_ingress_slot_rows"] = algo.num_envs * LEAD * (1 + algo.her_goals)
    settings = resolve_runtime_settings(
        given,
        algo_name=algo.name,
        num_envs=algo.num_envs,
        ingress_rows_limit=usable_memory() // (topology.num_collectors * schema.nbytes),
        defaults=defaults,
    )
    reproducible = training.mode != "async"
    collector = CollectorSpec(
        source=source,
        device="cpu" if placement.env_device == "cpu" else placement.ring_device,
        schema=schema,
        requests=policy.requests,
        answers=policy.answers,
        n_step=algo.n_step,
        gamma=algo.gamma,
        her_goals=algo.her_goals,
        metrics_interval=settings.collector_metrics_interval,
        reproducible=reproducible,
        seed=training.seed,
        num_envs=algo.num_envs,
    )
    server_device = "cpu" if topology.node_cpus else placement.server_device
    server = ServerSpec(
        policy=policy,
        device=server_device,
        compile=compile_update,
        in_background=compiles_in_background(training),
        batch_across_slots=not reproducible,
    )
    learner = _learner_spec(
        config, settings, topology, algorithm, collector, pacing, compile_update
    )
    return Plan(
        config=config,
        settings=settings,
        placement=placement,
        topology=topology,
        precision=dtype,
        collector=collector,
        server=server,
        learner=learner,
        evaluator=_evaluator_spec(config, topology, policy, source, learner),
    )


def _probe(config: Config, trained: ObservationLayout | None) -> EnvSource:
    source, training = probe(config.env, config.algo), config.training
    if trained is None:
        plan_checks.check_observations(config.algo, source)
    if config.env.eval_kwargs:
        plan_checks.check_evaluation(source, config.algo)
    return dataclasses.replace(
        source,
        layout=trained if trained and source.layout.can_be_read_as(trained) else source.layout,
        compile=source.components and compiles(training, source.device),
        max_bad_share=training.max_bad_share,
    )


def _learner_spec(
    config: Config,
    settings: RuntimeSettings,
    topology: Topology,
    algorithm: Algorithm,
    collector: CollectorSpec,
    pacing: Pacing,
    compile_update: bool,
) -> LearnerWorkerSpec:
    algo, training, devices = config.algo, config.training, topology.learner_devices
    schema, source, on_gpu = collector.schema, collector.source, devices[0] != "cpu"
    passes, init_from = passes_of(algorithm), training.init_from
    # A rollout, with what a vector step may add, and the one before it.
    rollouts = dataclasses.replace(
        algo, replay_capacity=2 * algo.num_envs * (algo.rollout_steps + 1)
    )
    return LearnerWorkerSpec(
        learner=LearnerSpec(
            pacing=pacing,
            stop_at_return=training.stop_at_return,
            lockstep=collector.reproducible,
            own_process=training.mode != "serial",
            random_at_first=init_from is None,
        ),
        updater=UpdaterSpec(
            algorithm=algorithm,
            schema=schema,
            replay=rollouts if passes else algo,
            batch_size=settings.batch_size,
            frames=_frames(algo, collector) if len(devices) == 1 and not passes else None,
            devices=devices,
            seed=training.seed,
            guarded=on_gpu,
            deterministic=collector.reproducible and on_gpu,
            must_compile=training.compile is True,
            passes=passes,
            schedule=algo.lr_schedule,
            final_share=algo.final_lr_share,
            pacing=pacing,
        ),
        initial_replay=InitialReplay.of(config, schema, source.actions),
        init_from=Path(init_from).expanduser().absolute() if init_from else None,
        compile=compile_update,
        in_background=compiles_in_background(training) and devices == ("cpu",),
        checkpoint_interval_s=training.checkpoint_interval_s,
        save_replay=training.save_replay,
        stored=_stored(config, topology, source, schema) | {"pacing_origin": pacing.origin},
    )


def _frames(algo: AlgoConfig, collector: CollectorSpec) -> FrameStorage | None:
    """How the replay keeps each image once; None stores whole rows."""
    schema, layout = collector.schema, collector.schema.layout
    images = algo.encoder != "flat" and layout.has_image(range(len(layout.leaves)))
    if not images or len(schema.fields_from(Source.STATE, Source.NEXT_STATE)) != 2:
        return None
    if algo.her_goals:
        # A relabelled row has observations of its own.
        return None
    stacking = collector.source.stacking or Stacking.whole(layout)
    # A frame is last needed two rounds, a window and a stack after the row that brought it.
    reach = 2 * algo.num_envs * (2 * LEAD + algo.n_step + stacking.depth)
    return FrameStorage(schema=schema, stacking=stacking, reach=reach)


def _stored(
    config: Config, topology: Topology, source: EnvSource, schema: RowSchema
) -> dict[str, Any]:
    """What a checkpoint needs, to be read without the environment."""
    return {
        "config": as_json(config),
        "kwargs": exact_kwargs(config),
        "envs_per_process": topology.envs_per_process,
        **stored_env.manifest_entries(source),
        "schema": dataclasses.asdict(schema),
        "actions": dataclasses.asdict(source.actions),
        "components": source.components,
    }


def _evaluator_spec(
    config: Config,
    topology: Topology,
    policy: PolicySpec,
    source: EnvSource,
    learner: LearnerWorkerSpec,
) -> EvaluatorSpec | None:
    if (training := config.training).eval_interval is None:
        return None
    return EvaluatorSpec(
        policy=policy,
        source=source.for_evaluation(),
        best_by=training.best_by,
        pacing=learner.learner.pacing,
        interval=training.eval_interval,
        episodes=training.eval_episodes,
        envs=envs_for(training.eval_episodes, topology.envs_per_process),
        max_steps=training.eval_max_steps,
        seed=training.seed,
        stored=learner.stored,
    )
