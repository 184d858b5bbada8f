"""The defaults that follow `algo.name`."""

from typing import Any

# Of every algorithm that is named, but for what its own recipe changes.
STANDARD: dict[str, Any] = {
    "hidden_sizes": (256, 256),
    "critic_hidden_sizes": None,
    "network": "mlp",
    "batch_norm": False,
    "unit_norm": False,
    "learning_rate": 1e-3,
    "final_lr_share": 0.0,
    "adam_betas": (0.9, 0.999),
    "learning_starts": 1000,
    "tau": 0.005,
    "n_step": 1,
    "normalize_rewards": False,
    "noise_hold": 1,
    "target_critics": True,
    "reward_scale": 1.0,
    "atoms": None,
    "value_range": (-20.0, 20.0),
    "initial_temperature": 1.0,
    "epsilon": 0.05,
}
RECIPES: dict[str, dict[str, Any]] = {
    "flashsac": {
        "hidden_sizes": (128, 128),
        "critic_hidden_sizes": (256, 256),
        "network": "residual",
        "batch_norm": True,
        "unit_norm": True,
        "learning_rate": 3e-4,
        "lr_schedule": "cosine",
        "final_lr_share": 0.5,
        "tau": 0.01,
        "normalize_rewards": True,
        "noise_hold": 16,
        "actor_interval": 2,
        "atoms": 101,
        "value_range": (-5.0, 5.0),
        "initial_temperature": 0.01,
    }
}


def unset_values(algo: object, recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe's values for those keys of `algo` that are still `auto`."""
    values = {key: value for key, value in recipe.items() if getattr(algo, key) == "auto"}
    if "critic_hidden_sizes" in values and "hidden_sizes" not in values:
        # Sizes that the user gives are those of every network.
        values["critic_hidden_sizes"] = None
    return values
