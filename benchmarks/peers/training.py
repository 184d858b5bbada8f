"""A run of a Stable-Baselines3 or SBX model, and its summary."""

import importlib
import os
import statistics
import time
from pathlib import Path

LIBRARIES = {"sbx": "sbx", "sb3": "stable_baselines3", "sb3-contrib": "sb3_contrib"}


def import_library(peer):
    # Slipring keeps its compiled update between runs, so SBX does too.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slipring", "jax")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return importlib.import_module(LIBRARIES[peer])


def learn(model, total_steps, stop_at_return, deadline=float("inf")):
    """Train until the last 10 episodes pass `stop_at_return`, or the monotonic `deadline`."""
    marks, curve, clock = [], [], [(time.monotonic(), None)]

    def mean_return():
        returns = [episode["r"] for episode in list(model.ep_info_buffer)[-10:]]
        return statistics.fmean(returns) if returns else None

    def keep_going(*_):
        now = time.monotonic()
        # Counted from the end of the first updates, which leaves the peer's compiling out.
        if not marks and model._n_updates:
            marks.append((now, model.num_timesteps - model.n_envs, model._n_updates))
        if model.num_timesteps >= (len(curve) + 1) * total_steps / 200:
            curve.append((model.num_timesteps, mean_return()))
        if now > clock[-1][0] + 1:
            clock.append((now, mean_return()))
        unmet = stop_at_return is None or len(model.ep_info_buffer) < 10
        return now < deadline and (unmet or mean_return() <= stop_at_return)

    model.learn(total_steps, callback=keep_going)
    began, steps, updates = marks[0]
    ended = time.monotonic()
    return {
        "env_steps": model.num_timesteps,
        "updates": model._n_updates,
        "steps_per_second": (model.num_timesteps - steps) / (ended - began),
        "updates_per_second": (model._n_updates - updates) / (ended - began),
        "mean_return": mean_return(),
        "curve": curve,
        # Returns by the seconds that were left until the end.
        "countdown": [(ended - then, value) for then, value in [*clock, (ended, mean_return())]],
    }
