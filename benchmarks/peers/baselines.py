"""Trains Stable-Baselines3 or SBX with a Slipring config's settings, and writes a summary.

python -m benchmarks.peers.baselines sb3|sb3-contrib|sbx SETTINGS_JSON SUMMARY_FILE
"""

import importlib
import json
import os
import pkgutil
import statistics
import sys
import time
from pathlib import Path

LIBRARIES = {"sbx": "sbx", "sb3": "stable_baselines3", "sb3-contrib": "sb3_contrib"}


def ppo_options(peer, algo):
    """With a constant rate, and without normalisers, which is less work than Slipring's."""
    import torch

    network = {"net_arch": algo["hidden_sizes"]}
    if algo["memory"]:
        # One LSTM for the actor and the critic, as in Slipring.
        network |= {"lstm_hidden_size": algo["memory_size"], "shared_lstm": True}
        network["enable_critic_lstm"] = False
    if algo["activation"] == "relu" and peer != "sbx":
        # For images: an encoder each, whose last layer is the hidden one.
        network = {"net_arch": [], "share_features_extractor": False}
        network["activation_fn"] = torch.nn.ReLU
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
    }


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
    # Slipring keeps its compiled update between runs, so SBX does too.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slipring", "jax")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    library = importlib.import_module(LIBRARIES[peer])
    from stable_baselines3.common.env_util import make_vec_env

    source = task["id"] or pkgutil.resolve_name(task["factory"])
    kwargs = task["kwargs"] | ({"disable_env_checker": True} if task["id"] else {})
    env = make_vec_env(source, algo["num_envs"], env_kwargs=kwargs)
    kind = "MultiInput" if hasattr(env.observation_space, "spaces") else "Mlp"
    kind = "Cnn" if len(env.observation_space.shape or ()) == 3 else kind
    model = getattr(library, "RecurrentPPO" if algo["memory"] else algo["name"].upper())(
        f"{kind}LstmPolicy" if algo["memory"] else f"{kind}Policy",
        env,
        learning_rate=algo["learning_rate"],
        gamma=algo["gamma"],
        seed=training["seed"],
        device="cpu",
        **ppo_options(peer, algo) if algo["name"] == "ppo" else replay_options(algo, env),
    )
    marks, curve = [], []

    def mean_return():
        returns = [episode["r"] for episode in list(model.ep_info_buffer)[-10:]]
        return statistics.fmean(returns) if returns else None

    def keep_going(*_):
        # Counted from the end of the first updates, which leaves the peer's compiling out.
        if not marks and model._n_updates:
            marks.append(
                (time.monotonic(), model.num_timesteps - algo["num_envs"], model._n_updates)
            )
        if model.num_timesteps >= (len(curve) + 1) * training["total_steps"] / 200:
            curve.append((model.num_timesteps, mean_return()))
        wanted = training["stop_at_return"]
        return wanted is None or len(model.ep_info_buffer) < 10 or mean_return() <= wanted

    model.learn(training["total_steps"], callback=keep_going)
    began, steps, updates = marks[0]
    seconds = time.monotonic() - began
    summary = {
        "env_steps": model.num_timesteps,
        "updates": model._n_updates,
        "steps_per_second": (model.num_timesteps - steps) / seconds,
        "updates_per_second": (model._n_updates - updates) / seconds,
        "mean_return": mean_return(),
        "curve": curve,
    }
    out.write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
