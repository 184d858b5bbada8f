"""Refusals of configs whose keys are each valid, and do not go together or suit the task."""

import importlib.util

from slipring.configs import Config, ConfigError, TrainingConfig
from slipring.configs.schema import ObservationConfig
from slipring.envs.source import EnvSource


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
    if training.wandb_project and importlib.util.find_spec("wandb") is None:
        raise ConfigError("training.wandb_project", "needs Slipring's [wandb] extra")
    if config.cluster.address:
        if training.mode != "async":
            raise ConfigError("training.mode", "a cluster runs only in async mode")
        if source.device != "cpu" or training.collector_tensor_device == "cuda":
            raise ConfigError("cluster.address", "collector nodes step and serve on their CPUs")
