"""Trains Stable-Baselines3 or SBX with a Slipring config's settings, and writes a summary.

python -m benchmarks.peer sb3|sbx SETTINGS_JSON SUMMARY_FILE
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path


def main():
    peer, settings, out = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    algo, training = settings["algo"], settings["training"]
    if peer == "sbx":
        # Slipring keeps its compiled update between runs, so SBX does too.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(os.environ["XDG_CACHE_HOME"], "jax"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        from sbx import SAC
    else:
        from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    model = SAC(
        "MlpPolicy",
        make_vec_env(
            settings["env"]["id"], algo["num_envs"], env_kwargs={"disable_env_checker": True}
        ),
        learning_rate=algo["learning_rate"],
        buffer_size=algo["replay_capacity"],
        learning_starts=algo["learning_starts"],
        batch_size=algo["batch_size"],
        gradient_steps=algo["updates_per_step"],
        gamma=algo["gamma"],
        tau=algo["tau"],
        policy_kwargs={"net_arch": algo["hidden_sizes"]},
        seed=training["seed"],
        device="cpu",
    )
    marks, curve = [], []

    def last_returns():
        return [episode["r"] for episode in list(model.ep_info_buffer)[-10:]]

    def keep_going(*_):
        # Counted from the end of the first updates, which leaves the peer's compiling out.
        if not marks and model._n_updates:
            marks.append((time.monotonic(), model.num_timesteps, model._n_updates))
        if model.num_timesteps >= (len(curve) + 1) * training["total_steps"] / 200:
            returns = last_returns()
            curve.append((model.num_timesteps, statistics.fmean(returns) if returns else None))
        if training["stop_at_return"] is None or len(returns := last_returns()) < 10:
            return True
        return statistics.fmean(returns) <= training["stop_at_return"]

    model.learn(training["total_steps"], callback=keep_going)
    began, steps, updates = marks[0]
    seconds, returns = time.monotonic() - began, last_returns()
    summary = {
        "env_steps": model.num_timesteps,
        "updates": model._n_updates,
        "steps_per_second": (model.num_timesteps - steps) / seconds,
        "updates_per_second": (model._n_updates - updates) / seconds,
        "mean_return": statistics.fmean(returns) if returns else None,
        "curve": curve,
    }
    out.write_text(json.dumps(summary))


if __name__ == "__main__":
    main()
