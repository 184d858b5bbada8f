"""Refusals of configs whose keys are each valid, and do not go together or suit the task."""

import importlib.util

from slipring.algorithms import Algorithm, OnPolicyAlgorithm
from slipring.configs import Config, ConfigError, TrainingConfig
from slipring.configs.schema import ObservationConfig
from slipring.data.fields import Source
from slipring.data.schema import RowSchema
from slipring.envs.probe import probe
from slipring.envs.source import EnvSource
from slipring.storage import ranking


def check_observations(algo: ObservationConfig, source: EnvSource) -> None:
    """Refuse observations that a new run would misread."""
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


def check_evaluation(source: EnvSource, algo: ObservationConfig) -> None:
    """Refuse `env.eval_kwargs` with which the policy could not be evaluated."""
    try:
        evaluated = probe(source.for_evaluation().config, algo)
    except ConfigError as error:
        raise ConfigError("env.eval_kwargs", error.cause) from error
    if not evaluated.layout.can_be_read_as(source.layout) or evaluated.actions != source.actions:
        raise ConfigError("env.eval_kwargs", "they change the environment's spaces")


def check_hindsight(source: EnvSource, schema: RowSchema) -> None:
    """Refuse an environment or rows that cannot be given other goals."""
    key = "algo.her_goals"
    if source.hindsight_obstacle:
        raise ConfigError(key, source.hindsight_obstacle)
    if source.device != "cpu":
        raise ConfigError(key, "relabels on the host, so the environment must be on the CPU")
    following = (Source.NEXT_ACTION, Source.EPISODE_SUM, Source.CARRY, Source.SERIAL)
    if fields := schema.fields_from(*following):
        cause = f"a row's {fields[0].name} depends on the real goal, so it cannot be relabelled"
        raise ConfigError(key, f"{cause}; leave out algo.memory and algo.target")
    if not schema.fields_from(Source.NEXT_STATE) or not schema.fields_from(Source.TERMINATED):
        raise ConfigError(key, "needs an algorithm whose rows have next_state and done")


def check_one_per_process(training: TrainingConfig, collectors: int) -> None:
    """Refuse a config that would start such a simulator twice in a process."""
    cause = "Isaac Sim starts only once in a process"
    if (training.inference_slot_capacity or 1) > 1:
        raise ConfigError("training.inference_slot_capacity", f"must be 1: {cause}")
    if training.mode == "serial" and (collectors > 1 or training.eval_interval):
        raise ConfigError("training.mode", f"serial allows one collector and no evaluator: {cause}")


def check_together(config: Config, source: EnvSource) -> None:
    """Refuse keys that do not go together."""
    algo, training, learners = config.algo, config.training, config.training.num_learners
    if (algo.batch_size or 0) % learners:
        raise ConfigError("algo.batch_size", f"must divide evenly among {learners} learners")
    if algo.replay_capacity < learners:
        raise ConfigError("algo.replay_capacity", f"leaves one of {learners} learners no row")
    if learners > 1 and training.mode == "serial":
        raise ConfigError("training.num_learners", "serial mode is one process, so one learner")
    best_by = ranking.metric_name(training.best_by)
    if best_by not in ranking.FROM_TRAINING and training.eval_interval is None:
        cause = f"without training.eval_interval it is one of {', '.join(ranking.FROM_TRAINING)}"
        raise ConfigError("training.best_by", cause)
    if training.wandb_project and importlib.util.find_spec("wandb") is None:
        raise ConfigError("training.wandb_project", "needs Slipring's [wandb] extra")
    if config.cluster.address:
        if training.mode != "async":
            raise ConfigError("training.mode", "a cluster runs only in async mode")
        if source.device != "cpu" or training.collector_tensor_device == "cuda":
            raise ConfigError("cluster.address", "collector nodes step and serve on their CPUs")


def check_algorithm(config: Config, algorithm: Algorithm) -> None:
    """Refuse what rollouts or sequences cannot work with."""
    algo, training = config.algo, config.training
    on_policy, size, key = (
        isinstance(algorithm, OnPolicyAlgorithm),
        algo.batch_size or 0,
        "batch_size",
    )
    if on_policy:
        rollout, key = algo.num_envs * algo.rollout_steps, "minibatches"
        size, left = divmod(rollout, algo.minibatches)
        if left or size % training.num_learners or size < 2 * training.num_learners:
            cause = f"must divide the {rollout:,} rows of a rollout evenly, among all learners too"
            raise ConfigError("algo.minibatches", f"{cause}, and leave each at least two")
        if training.initial_replay:
            raise ConfigError("training.initial_replay", "an on-policy run trains only on new rows")
        if algo.n_step > 1 or algo.prioritized:
            raise ConfigError("algo.name", "a rollout has neither algo.n_step nor priorities")
    elif algo.lr_schedule == "adaptive":
        raise ConfigError("algo.lr_schedule", "adaptive follows the KL of ppo and appo")
    if algo.batch_norm and size < 2 * training.num_learners:
        raise ConfigError("algo.batch_size", "batch norm needs two rows or more for each learner")
    if algorithm.recurrent:
        if size % (algo.sequence_length * training.num_learners):
            cause = f"gives batches of {size:,} rows, which each learner must split into sequences"
            raise ConfigError(
                f"algo.{key}", f"{cause} of algo.sequence_length={algo.sequence_length}"
            )
        if algo.n_step > 1:
            raise ConfigError("algo.n_step", "must be 1 with algo.memory, which sees every step")
        if algo.prioritized:
            raise ConfigError("algo.prioritized", "draws rows, and algo.memory needs sequences")
