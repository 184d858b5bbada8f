"""Prints the steps a second of TorchRL's asynchronous collectors, with a 256x256 policy.

python -m benchmarks.peers.torchrl_collect TASK COLLECTORS ENVS SECONDS
"""

import os
import sys
import time
from functools import partial

import torch
from torchrl.collectors import AsyncBatchedCollector, MultiAsyncCollector
from torchrl.envs import DoubleToFloat, GymWrapper, TransformedEnv

from benchmarks.peers.torchrl_sac import make_actor, make_env


def make_vector(task, envs):
    import gymnasium

    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    vector = gymnasium.make_vec(task, envs, "sync", options, disable_env_checker=True)
    return TransformedEnv(GymWrapper(vector), DoubleToFloat())


def main():
    task, collectors, envs, seconds = sys.argv[1], *map(int, sys.argv[2:4]), float(sys.argv[4])
    torch.set_num_threads(1)
    policy = make_actor(make_env(task), [256, 256])
    if envs > 1:
        makers = [partial(make_vector, task, envs)] * collectors
        collector = MultiAsyncCollector(
            makers, policy, frames_per_batch=32 * envs, num_sub_threads=1
        )
    else:
        makers = [partial(make_env, task)] * collectors
        collector = AsyncBatchedCollector(makers, policy=policy, frames_per_batch=200)
    steps = 0
    for number, batch in enumerate(collector):
        if number <= 3:
            began, steps = time.monotonic(), 0
        else:
            steps += batch.numel()
            if (elapsed := time.monotonic() - began) > seconds:
                break
    collector.shutdown()
    print(steps / elapsed, flush=True)
    # One of its finalisers waits for ever when the interpreter ends.
    os._exit(0)


if __name__ == "__main__":
    main()
