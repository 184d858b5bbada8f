"""A stored config as today's keys, with the values that its run had.

To rename a key, list it in `RENAMED`. To add one, list in `BEFORE_THE_KEY` the value that gives the
behaviour of the runs before it. A default may then move freely, since no stored run takes it.
"""

import copy
from collections.abc import Mapping
from typing import Any

import yaml

# Each earlier name of a key, and the name that followed it.
RENAMED: dict[str, str] = {}
BEFORE_THE_KEY: dict[str, Any] = {
    "env.components": {},
    "env.log_info": None,
    "algo.kwargs": {},
    "algo.adam_betas": [0.9, 0.999],
    "algo.weight_decay": 0.0,
    "algo.prioritized": False,
    "algo.priority_exponent": 0.6,
    "algo.importance_exponent": 0.4,
    "algo.critic_hidden_sizes": None,
    "algo.activation": "relu",
    "algo.layer_norm": False,
    "algo.network": "mlp",
    "algo.encoder": "flat",
    "algo.actor_interval": "auto",
    "algo.reward_scale": 1.0,
    "algo.atoms": None,
    "algo.value_range": [-20.0, 20.0],
    "algo.cost_budget": None,
    "algo.multiplier_rate": 0.002,
    "algo.max_multiplier": 20.0,
    "algo.exploration_noise": [0.05, 0.4],
    "algo.target_noise": 0.2,
    "algo.target_noise_clip": 0.5,
    "algo.epsilon": 0.05,
    "algo.epsilon_steps": 10000,
    "algo.double": True,
    "algo.dueling": True,
    "algo.target": "max",
    "algo.heads": 1,
    "algo.head_probability": 0.5,
    "algo.prior_scale": 0.0,
    "training.initial_replay": None,
    "training.num_learners": 1,
    "training.eval_interval": None,
    "training.eval_episodes": 10,
    "training.eval_max_steps": 10000,
    "training.tensorboard": True,
    "training.wandb_project": None,
    "training.prometheus_port": None,
    "training.prometheus_host": "127.0.0.1",
    "training.trace": False,
    "cluster.address": None,
    "cluster.num_nodes": "auto",
    "cluster.cpus_per_node": "auto",
    "training.max_bad_share": 0.05,
    "algo.memory": None,
    "algo.memory_size": 64,
    "algo.sequence_length": 16,
    "algo.burn_in": 8,
    "algo.critic_learning_rate": None,
    "algo.max_grad_norm": 0.0,
    "algo.lr_schedule": "constant",
    "algo.rollout_steps": 128,
    "algo.epochs": 5,
    "algo.minibatches": 4,
    "algo.gae_lambda": 0.95,
    "algo.clip_range": 0.2,
    "algo.entropy_weight": 0.0,
    "algo.value_weight": 0.5,
    "algo.target_kl": 0.01,
    "algo.initial_std": 1.0,
    "algo.normalize_returns": True,
    "algo.her_goals": 0,
    "env.eval_kwargs": {},
    "env.wrappers": [],
    "env.curriculum": {},
    "training.init_from": None,
    "training.save_replay": True,
    "training.best_by": "mean_return",
    "algo.batch_norm": False,
    "algo.unit_norm": False,
    "algo.final_lr_share": 0.0,
    "algo.normalize_rewards": False,
    "algo.noise_hold": 1,
    "algo.target_critics": True,
}


def config_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every key's value, by dotted key, from a checkpoint's manifest or a `run_config.json`."""
    values = {
        f"{section}.{name}": value
        for section, entries in stored["config"].items()
        for name, value in entries.items()
    }
    values |= exact_values(stored)
    for old, new in RENAMED.items():
        if old in values:
            values[new] = values.pop(old)
    return copy.deepcopy(BEFORE_THE_KEY) | values


def exact_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that were stored as YAML too, since JSON changes some."""
    return yaml.safe_load(stored.get("kwargs", "{}"))
