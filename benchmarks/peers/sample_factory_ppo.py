"""Trains Sample Factory's PPO on a CPU with a Slipring config's settings, and writes a summary.

python -m benchmarks.peers.sample_factory_ppo sample-factory SETTINGS_JSON SUMMARY_FILE

It needs a Gymnasium below 1.0, so it has an environment of its own, and MuJoCo's v4 tasks.
"""

import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


class Clock(AlgoObserver):
    """The time and the steps at the end of each rollout's updates."""

    def __init__(self):
        self.marks = {}

    def on_training_step(self, runner, _):
        self.marks.setdefault(sum(runner.env_steps.values()), time.monotonic())


def make_env(name, cfg=None, env_config=None, render_mode=None):
    return gymnasium.make(name, disable_env_checker=True)


def main():
    settings, out = json.loads(sys.argv[2]), Path(sys.argv[3])
    algo, training, cores = settings["algo"], settings["training"], len(os.sched_getaffinity(0))
    name, rollout = settings["env"]["id"].replace("-v5", "-v4"), algo["rollout_steps"]
    register_env(name, make_env)
    # On two cores its serial mode is a tenth to a third faster.
    serial = cores <= 2
    workers = 1 if serial else math.gcd(cores, algo["num_envs"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"--env={name}", f"--train_dir={folder}"]
        parser, _ = parse_sf_args(arguments)
        parser.set_defaults(
            device="cpu",
            seed=training["seed"],
            serial_mode=serial,
            async_rl=False,
            num_workers=workers,
            num_envs_per_worker=algo["num_envs"] // workers,
            worker_num_splits=1,
            rollout=rollout,
            batch_size=algo["num_envs"] * rollout // algo["minibatches"],
            num_batches_per_epoch=algo["minibatches"],
            num_epochs=algo["epochs"],
            encoder_mlp_layers=algo["hidden_sizes"],
            nonlinearity=algo["activation"],
            actor_critic_share_weights=False,
            use_rnn=False,
            adaptive_stddev=False,
            decorrelate_envs_on_one_worker=False,
            train_for_env_steps=training["total_steps"],
        )
        _, runner = make_runner(parse_full_cfg(parser, arguments))
        runner.register_observer(clock := Clock())
        if status := runner.init() or runner.run():
            sys.exit(status)
    (first, began), *_, (last, ended) = clock.marks.items()
    rate = (last - first) / (ended - began)
    out.write_text(json.dumps({"env_steps": last, "steps_per_second": rate}))


if __name__ == "__main__":
    main()
