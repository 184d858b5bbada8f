"""PPO's whole runs beside SBX, Stable-Baselines3, sb3-contrib, rsl_rl and Sample Factory.

The settings are the same on every side, and the method is that of `benchmarks.whole_run`.
"""

from benchmarks import whole_run
from benchmarks.whole_run import Workload


def rate(preset, shape, passes, rollouts, systems, *more):
    """Steps a second for rollouts of `shape`, trained for `passes`: epochs and minibatches."""
    names = ("num_envs", "rollout_steps", "epochs", "minibatches")
    keys = [f"algo.{name}={value}" for name, value in zip(names, shape + passes, strict=True)]
    keys += [f"training.total_steps={shape[0] * shape[1] * rollouts}", *more]
    return Workload(preset, [*keys, "training.stop_at_return=null"], "steps_per_second", systems)


_WIDE, _NARROW = "algo.hidden_sizes=[256,256]", "algo.hidden_sizes=[64,64]"
_PEERS = ("sbx", "sb3", "rsl_rl", "sample-factory")
_PONG = ["env.backend=gymnasium", *whole_run.env_of("pong-ale")]
_TO_500 = [_WIDE, "algo.epochs=4", "algo.minibatches=4", "training.stop_at_return=500"]
WORKLOADS = {
    "large rollouts": rate("mujoco-ppo", (64, 64), (4, 4), 24, _PEERS, _WIDE),
    "small minibatches": rate("mujoco-ppo", (8, 256), (10, 32), 16, _PEERS, _NARROW),
    "cartpole": rate("cartpole-ppo", (64, 32), (4, 4), 96, ("sbx", "sb3", "sample-factory")),
    "recurrent": rate(
        "cartpole-memory", (16, 64), (4, 4), 16, ("sb3-contrib",), "algo.memory=lstm"
    ),
    "pong": rate("pong-ppo", (8, 128), (4, 4), 4, ("sb3",), *_PONG),
    **{
        f"{name} to 500": Workload("mujoco-ppo", [f"algo.name={name}", *_TO_500], "seconds", ())
        for name in ("ppo", "appo")
    },
}

if __name__ == "__main__":
    whole_run.main("on_policy", WORKLOADS, __doc__)
