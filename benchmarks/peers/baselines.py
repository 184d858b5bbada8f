"""Trains Stable-Baselines3 or SBX with a Slipring config's settings, and writes a summary.

python -m benchmarks.peers.baselines sb3|sb3-contrib|sbx SETTINGS_JSON SUMMARY_FILE
"""

import json
import pkgutil
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.peers.training import import_library, learn


def image_options(algo):
    """Slipring's convolutions, with one encoder for each network."""
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    from slipring.policies.images import tower

    class Convolutions(BaseFeaturesExtractor):
        def __init__(self, space):
            layers = torch.nn.Sequential(*tower(*space.shape), torch.nn.Flatten())
            super().__init__(space, layers(torch.zeros(1, *space.shape)).shape[1])
            self.layers = layers

        def forward(self, images):
            return self.layers(images)

    options = {"features_extractor_class": Convolutions, "activation_fn": torch.nn.ReLU}
    return options | ({"share_features_extractor": False} if algo["name"] == "ppo" else {})


def ppo_options(algo):
    """With a constant rate, and without normalisers, which is less work than Slipring's."""
    network = {"net_arch": algo["hidden_sizes"]}
    if algo["memory"]:
        # One LSTM for the actor and the critic, as in Slipring.
        network |= {"lstm_hidden_size": algo["memory_size"], "shared_lstm": True}
        network["enable_critic_lstm"] = False
    return {
        "n_steps": algo["rollout_steps"],
        "n_epochs": algo["epochs"],
        "batch_size": algo["num_envs"] * algo["rollout_steps"] // algo["minibatches"],
        "policy_kwargs": network,
    }


def replay_options(algo, env):
    return {
        "buffer_size": algo["replay_capacity"],
        "learning_starts": algo["learning_starts"],
        "batch_size": algo["batch_size"],
        "gradient_steps": algo["updates_per_step"],
        "tau": algo["tau"],
        "n_steps": algo["n_step"],
        "policy_kwargs": {"net_arch": algo["hidden_sizes"]},
        **exploration(algo, env),
        **hindsight(algo),
    }


def hindsight(algo):
    from stable_baselines3 import HerReplayBuffer

    keys = {"n_sampled_goal": algo["her_goals"], "goal_selection_strategy": "future"}
    wanted = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": keys}
    return wanted if algo["her_goals"] else {}


def wrap(wrappers, env):
    for wrapper in wrappers:
        ((name, keywords),) = wrapper.items()
        env = pkgutil.resolve_name(name)(env, **keywords)
    return env


def exploration(algo, env):
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    if algo["name"] == "td3":
        scale = np.full(env.action_space.shape, statistics.fmean(algo["exploration_noise"]))
        return {"action_noise": NormalActionNoise(0 * scale, scale)}
    if algo["name"] == "dqn":
        # Their targets follow once a step, which is less work than once an update.
        return {
            "train_freq": 1,
            "target_update_interval": 1,
            "exploration_final_eps": algo["epsilon"],
        }
    return {}


def main():
    peer, settings, out = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    task, algo, training = settings["env"], settings["algo"], settings["training"]
    library = import_library(peer)
    from stable_baselines3.common.env_util import make_vec_env

    source = task["id"] or pkgutil.resolve_name(task["factory"])
    kwargs = task["kwargs"] | ({"disable_env_checker": True} if task["id"] else {})
    env = make_vec_env(
        source, algo["num_envs"], env_kwargs=kwargs, wrapper_class=partial(wrap, task["wrappers"])
    )
    kind = "MultiInput" if hasattr(env.observation_space, "spaces") else "Mlp"
    kind = "Cnn" if len(env.observation_space.shape or ()) == 3 else kind
    options = ppo_options(algo) if algo["name"] == "ppo" else replay_options(algo, env)
    options["policy_kwargs"] |= image_options(algo) if kind == "Cnn" else {}
    model = getattr(library, "RecurrentPPO" if algo["memory"] else algo["name"].upper())(
        f"{kind}LstmPolicy" if algo["memory"] else f"{kind}Policy",
        env,
        learning_rate=algo["learning_rate"],
        gamma=algo["gamma"],
        seed=training["seed"],
        device="cpu",
        **options,
    )
    summary = learn(model, training["total_steps"], training["stop_at_return"])
    out.write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
