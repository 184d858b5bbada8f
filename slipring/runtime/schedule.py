"""When a run collects and when it updates, from its config and its kind of algorithm."""

from slipring.algorithms import Algorithm, OnPolicyAlgorithm
from slipring.configs import Config
from slipring.data.layout import round_up
from slipring.ipc.pacing import Pacing, RolloutPacing
from slipring.learner.rollouts import Passes


def pacing_of(config: Config, algorithm: Algorithm) -> Pacing:
    """An on-policy run ends with a whole rollout."""
    algo, total = config.algo, config.training.total_steps
    if isinstance(algorithm, OnPolicyAlgorithm):
        updates = algo.epochs * algo.minibatches
        return RolloutPacing(
            num_envs=algo.num_envs,
            updates_per_step=-(-updates // algo.rollout_steps),
            learning_starts=0,
            total_steps=round_up(total, algo.num_envs * algo.rollout_steps),
            lead=algo.rollout_steps,
            overlaps=algorithm.overlaps,
            updates_per_rollout=updates,
        )
    assert algo.updates_per_step
    return Pacing(
        num_envs=algo.num_envs,
        updates_per_step=algo.updates_per_step,
        learning_starts=algo.learning_starts,
        total_steps=total,
    )


def passes_of(algorithm: Algorithm) -> Passes | None:
    """How it trains on a rollout; None off-policy."""
    if not isinstance(algorithm, OnPolicyAlgorithm):
        return None
    algo = algorithm.config
    length = algo.sequence_length if algorithm.recurrent else 1
    return Passes(epochs=algo.epochs, minibatches=algo.minibatches, sequence_length=length)
