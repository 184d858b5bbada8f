"""When a run collects and when it updates, from its config and its kind of algorithm."""

from typing import Any

from slipring.algorithms import Algorithm, OnPolicyAlgorithm
from slipring.configs import Config
from slipring.data.layout import round_up
from slipring.ipc.pacing import Pacing, RolloutPacing
from slipring.learner.rollouts import Passes
from slipring.storage.checkpoints import Checkpoint


def pacing_of(config: Config, algorithm: Algorithm, resumed: Checkpoint | None) -> Pacing:
    """A resume with another `num_envs` or `updates_per_step` has them only for its new steps."""
    if resumed is None:
        return _pacing(config, algorithm, (0, 0))
    earlier, steps = resumed.config, resumed.progress.steps
    origin = tuple(resumed.manifest["pacing_origin"])
    if len({(c.algo.num_envs, c.algo.updates_per_step) for c in (config, earlier)}) > 1:
        origin = steps, _pacing(earlier, algorithm, origin).updates_due(steps)
    return _pacing(config, algorithm, origin)


def _pacing(config: Config, algorithm: Algorithm, origin: Any) -> Pacing:
    """An on-policy run ends with a whole rollout."""
    algo, total = config.algo, config.training.total_steps
    if isinstance(algorithm, OnPolicyAlgorithm):
        updates = algo.epochs * algo.minibatches
        return RolloutPacing(
            num_envs=algo.num_envs,
            updates_per_step=-(-updates // algo.rollout_steps),
            learning_starts=0,
            total_steps=origin[0] + round_up(total - origin[0], algo.num_envs * algo.rollout_steps),
            origin=origin,
            lead=algo.rollout_steps,
            overlaps=algorithm.overlaps,
            updates_per_rollout=updates,
        )
    return Pacing(
        num_envs=algo.num_envs,
        updates_per_step=algo.updates_per_step or 1,
        learning_starts=algo.learning_starts,
        total_steps=total,
        origin=origin,
    )


def passes_of(algorithm: Algorithm) -> Passes | None:
    """How it trains on a rollout; None off-policy."""
    if not isinstance(algorithm, OnPolicyAlgorithm):
        return None
    algo = algorithm.config
    length = algo.sequence_length if algorithm.recurrent else 1
    return Passes(epochs=algo.epochs, minibatches=algo.minibatches, sequence_length=length)
