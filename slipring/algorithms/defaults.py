"""The algorithm and the settings that `auto` stands for, given a task's spaces."""

import dataclasses
from typing import Any

from slipring.algorithms import OnPolicyAlgorithm, algorithm_class, default_name
from slipring.configs import AlgoConfig
from slipring.configs.recipes import unset_values
from slipring.configs.schema import KEYS
from slipring.configs.tree import check_keys_apply
from slipring.data.layout import ObservationLayout, round_up
from slipring.policies.actions import ActionSpec

# docs/benchmarks.md has the experiments behind these.
_OFF_POLICY: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "n_step": 3,
    "normalize_observations": True,
}
_DQN: dict[str, Any] = {"tau": 0.02, "epsilon": 0.02}
# For what batch norm does not go with.
_TUNED_SAC: dict[str, Any] = {
    "critic_hidden_sizes": (256, 256),
    "tau": 0.02,
    "actor_interval": 2,
    "initial_temperature": 0.1,
}
_CROSSQ: dict[str, Any] = {
    "batch_norm": True,
    "target_critics": False,
    # With three, HalfCheetah often settles into a slow gait.
    "n_step": 2,
    "adam_betas": (0.5, 0.999),
    "actor_interval": 3,
    # Without it, sparse rewards are often not found.
    "noise_hold": 16,
    "initial_temperature": 0.1,
}
_XQC: dict[str, Any] = _TUNED_SAC | {
    "critic_hidden_sizes": (192, 192),
    "batch_norm": True,
    "unit_norm": True,
    "atoms": 96,
}
XQC_ACTIONS, XQC_ENTROPY_AN_ACTION = 12, -0.5
# With normalised rewards. Single values then reach 50, near their size in the tasks that the usual
# learning rate is tuned on. Atoms reach a fifth beyond the largest return.
_SINGLE_VALUES: dict[str, Any] = {"reward_scale": 10.0}
_ATOMS: dict[str, Any] = {"value_range": (-6.0, 6.0), "initial_temperature": 0.01}

# The small one is DQN's, and that of batch norm, whose joint batch has twice the rows.
BATCH, SMALL_BATCH = 256, 128
# Random steps. After too few, a policy with many actions often commits to the first gait it finds.
WARM_UP, LONGEST_WARM_UP = 1000, 10_000
# Batch statistics need so many rows.
LEAST_ROWS = 32
# The transitions for each update.
_TRANSITIONS = {"sac": 8, "dqn": 4}
# Past so many updates for a vector step, batches grow instead.
MOST_UPDATES, LARGEST_BATCH = 16, 4096


def fill_in(
    algo: AlgoConfig, layout: ObservationLayout, actions: ActionSpec, learners: int, steps: int
) -> tuple[AlgoConfig, dict[str, int]]:
    """`algo` with a value for what is unset, and the defaults of its batch size and updates.

    The run has so many `steps`. Raises `ConfigError` for a key that the algorithm would ignore.
    """
    name = default_name(actions) if algo.name == "auto" else algo.name
    named = dataclasses.replace(algo, name=name)
    check_keys_apply(named)
    on_policy = issubclass(algorithm_class(name), OnPolicyAlgorithm)
    images = layout.has_image({*layout.actor, *layout.critic})
    counts = {k: KEYS[f"algo.{k}"].metadata["default"] for k in ("batch_size", "updates_per_step")}
    if algo.name == "auto" and not on_policy:
        recipe = _OFF_POLICY | {"normalize_rewards": not _has_own_units(algo)}
        if name == "dqn":
            recipe |= _DQN
        else:
            rows = (algo.batch_size or SMALL_BATCH) // learners
            plain = (images and algo.encoder != "flat") or rows < LEAST_ROWS
            recipe |= _sac(algo, actions.size, plain=plain)
            wanted = min(WARM_UP * actions.size**2, LONGEST_WARM_UP, steps // 10)
            recipe |= {"learning_starts": max(WARM_UP, wanted)}
        recipe |= {"n_step": 1} if algo.memory else {}
        named = dataclasses.replace(algo, name=name, **unset_values(algo, recipe))
        counts = _counts(named, learners)
    suited = {
        "encoder": "conv" if images else "flat",
        "normalize_observations": on_policy,
        "max_grad_norm": 1.0 if on_policy else 0.0,
        "lr_schedule": "adaptive" if on_policy else "constant",
    }
    values = unset_values(named, suited)
    if not on_policy:
        values |= {key: getattr(algo, key) or count for key, count in counts.items()}
    return dataclasses.replace(named, **values), counts


def _has_own_units(algo: AlgoConfig) -> bool:
    """Whether the config counts on values in the units of the task's rewards."""
    given = vars(algo)
    if given["normalize_rewards"] != "auto":
        return not algo.normalize_rewards
    scaled = given["reward_scale"] != "auto" or given["value_range"] != "auto"
    return scaled or algo.prior_scale > 0 or algo.cost_budget is not None


def _sac(algo: AlgoConfig, actions: int, *, plain: bool) -> dict[str, Any]:
    if _has_own_units(algo):
        return _TUNED_SAC
    given = {key: value for key, value in vars(algo).items() if value != "auto"}
    own = ":" in algo.network + algo.encoder
    other_norm = algo.layer_norm or given.get("batch_norm") is False
    # Relabelled returns can be far larger than real ones, and would fall outside any atoms.
    if plain or own or other_norm or algo.memory or algo.her_goals:
        recipe = _TUNED_SAC
    elif given.get("atoms", actions >= XQC_ACTIONS) or given.get("network") == "residual":
        recipe = _XQC | {"target_entropy": XQC_ENTROPY_AN_ACTION * actions}
    elif given.get("target_critics", "tau" in given):
        recipe = _TUNED_SAC
    else:
        recipe = _CROSSQ
    return recipe | (_ATOMS if (recipe | given).get("atoms") else _SINGLE_VALUES)


def _counts(algo: AlgoConfig, learners: int) -> dict[str, int]:
    size = BATCH if algo.name == "sac" and not algo.batch_norm else SMALL_BATCH
    wanted = -(-algo.num_envs // _TRANSITIONS[algo.name])
    updates = min(wanted, MOST_UPDATES)
    unit = learners * (algo.sequence_length if algo.memory else 1)
    size = round_up(min(size * (wanted // updates), LARGEST_BATCH), unit)
    return {"batch_size": size, "updates_per_step": updates}
