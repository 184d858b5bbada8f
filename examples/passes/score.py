"""Scores a run on programs that it has not seen, beside random passes. LLVM's -O2 scores 1.

python -m examples.passes.score RUN_DIR [PROGRAMS]
"""

import sys

import torch

import slipring
from examples.passes.task import STEPS, TRAINING_PROGRAMS, make


def scores(choose, count):
    env = make(count, programs=(TRAINING_PROGRAMS, 10**9))
    (observations, info), total = env.reset(seed=0), 0
    for _ in range(STEPS):
        observations, reward, _, _, info = env.step(choose(observations, info["action_mask"]))
        total = total + reward
    return total


if __name__ == "__main__":
    policy, count = slipring.load_policy(sys.argv[1]), int([*sys.argv, 500][2])
    torch.manual_seed(0)
    choosers = {
        "agent": lambda observations, mask: policy(observations, action_mask=mask),
        "random": lambda _, mask: torch.multinomial(mask, 1)[:, 0],
    }
    for name, choose in choosers.items():
        found = scores(choose, count)
        print(f"{name}: mean {found.mean():.3f}, median {found.median():.3f}")
