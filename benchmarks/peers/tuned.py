"""Trains SBX or Stable-Baselines3 at its best known settings for a task, and writes a summary.

python -m benchmarks.peers.tuned "LIBRARY ALGORITHM" SETTINGS_JSON SUMMARY_FILE

SAC and CrossQ have every setting of Slipring's tuned SAC that they take, and the narrow CrossQ
those of its default. DQN and PPO have those of the RL Baselines3 Zoo.
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.peers.training import import_library, learn

_TUNED = {"envs": 16, "normalize": "observations", "gradient_steps": 2, "n_steps": 3}
_TUNED |= {"learning_rate": 1e-3, "learning_starts": 5000, "ent_coef": "auto_0.1"}
_NARROW = {"batch_size": 128, "policy_kwargs": {"net_arch": [128, 128]}}
_SAC = _TUNED | {"tau": 0.02, "policy_delay": 2}
CONTINUOUS = {
    "SAC": _SAC,
    "SAC, narrow": _SAC | _NARROW,
    "CrossQ": _TUNED | {"policy_kwargs": {"net_arch": {"pi": [128, 128], "qf": [256, 256]}}},
    "CrossQ, narrow": _TUNED | _NARROW | {"n_steps": 2, "learning_starts": 10_000},
}


def _dqn(rate, batch, buffer, starts, interval, every, updates, falling_steps, epsilon):
    return {
        "learning_rate": rate,
        "batch_size": batch,
        "buffer_size": buffer,
        "learning_starts": starts,
        "target_update_interval": interval,
        "train_freq": every,
        "gradient_steps": updates,
        "falling_steps": falling_steps,
        "exploration_final_eps": epsilon,
        "policy_kwargs": {"net_arch": [256, 256]},
    }


def _ppo(envs, steps, batch, epochs, gae_lambda, **others):
    keys = {"envs": envs, "n_steps": steps, "batch_size": batch, "n_epochs": epochs}
    return keys | {"gae_lambda": gae_lambda} | others


_LANDER_DQN = _dqn(6.3e-4, 128, 50_000, 0, 250, 4, 4, 12_000, 0.1)
DISCRETE = {
    "CartPole-v1": {
        "DQN": _dqn(2.3e-3, 64, 100_000, 1000, 10, 256, 128, 8000, 0.04),
        # The zoo's rate and clip range fall to zero over 100,000 steps.
        "PPO": _ppo(8, 32, 256, 20, 0.8, gamma=0.98, learning_rate=1e-3),
    },
    "Acrobot-v1": {"DQN": _LANDER_DQN, "PPO": _ppo(16, 256, 64, 4, 0.94, normalize="both")},
    "LunarLander-v3": {
        "DQN": _LANDER_DQN,
        "PPO": _ppo(16, 1024, 64, 4, 0.98, gamma=0.999, ent_coef=0.01),
    },
    "minigrid:MiniGrid-DoorKey-5x5-v0": {
        "PPO": _ppo(8, 128, 64, 10, 0.95, learning_rate=2.5e-4, normalize="both")
    },
}


def _flat_grid(env):
    from gymnasium.wrappers import FlattenObservation
    from minigrid.wrappers import ImgObsWrapper

    return FlattenObservation(ImgObsWrapper(env))


def _make_env(task, count, normalize, gamma, seed):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

    if task["backend"] == "envpool":
        from benchmarks.peers.envpool_vec_env import EnvPoolVecEnv

        env = VecMonitor(EnvPoolVecEnv(task["id"], count, seed))
    else:
        wrapper = _flat_grid if "MiniGrid" in task["id"] else None
        keys = {"disable_env_checker": True}
        env = make_vec_env(task["id"], count, env_kwargs=keys, wrapper_class=wrapper)
    return VecNormalize(env, norm_reward=normalize == "both", gamma=gamma) if normalize else env


def main():
    began = time.monotonic()
    (peer, _, name), settings = sys.argv[1].partition(" "), json.loads(sys.argv[2])
    task, training, library = settings["env"], settings["training"], import_library(peer)
    options, steps = dict(DISCRETE.get(task["id"], CONTINUOUS)[name]), training["total_steps"]
    if falling := options.pop("falling_steps", None):
        options["exploration_fraction"] = falling / steps
    shape = options.pop("envs", 1), options.pop("normalize", None), options.get("gamma", 0.99)
    env, kind = _make_env(task, *shape, training["seed"]), getattr(library, name.partition(",")[0])
    model = kind("MlpPolicy", env, seed=training["seed"], device="cpu", **options)
    summary = learn(model, steps, training["stop_at_return"], began + settings["limit_s"])
    Path(sys.argv[3]).write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
