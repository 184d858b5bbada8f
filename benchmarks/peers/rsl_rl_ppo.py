"""Trains rsl_rl's PPO on a CPU with a Slipring config's settings, and writes a summary.

python -m benchmarks.peers.rsl_rl_ppo rsl_rl SETTINGS_JSON SUMMARY_FILE
"""

import json
import sys
import time
from pathlib import Path

import gymnasium
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class GymnasiumEnvs(VecEnv):
    def __init__(self, name, count, seed):
        mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        self._envs = gymnasium.make_vec(name, count, "sync", mode, disable_env_checker=True)
        self._seen, _ = self._envs.reset(seed=seed)
        self.num_envs, self.num_actions = self._envs.action_space.shape
        self.device, self.cfg = "cpu", {}

    def get_observations(self):
        return TensorDict({"policy": torch.tensor(self._seen, dtype=torch.float32)}, self.num_envs)

    def step(self, actions):
        self._seen, rewards, done, truncated, _ = self._envs.step(actions.clamp(-1, 1).numpy())
        extras = {"time_outs": torch.from_numpy(truncated)}
        rewards = torch.from_numpy(rewards).float()
        return self.get_observations(), rewards, torch.from_numpy(done | truncated), extras


def main():
    settings, out = json.loads(sys.argv[2]), Path(sys.argv[3])
    algo, training = settings["algo"], settings["training"]
    model = {"class_name": "MLPModel", "hidden_dims": algo["hidden_sizes"]}
    model |= {"activation": algo["activation"], "obs_normalization": True}
    tree = {
        "num_steps_per_env": algo["rollout_steps"],
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": algo["epochs"],
            "num_mini_batches": algo["minibatches"],
        },
    }
    envs = GymnasiumEnvs(settings["env"]["id"], algo["num_envs"], training["seed"])
    runner, rollout = OnPolicyRunner(envs, tree), algo["num_envs"] * algo["rollout_steps"]
    runner.learn(1)
    began, rest = time.monotonic(), training["total_steps"] // rollout - 1
    runner.learn(rest)
    rate = rest * rollout / (time.monotonic() - began)
    out.write_text(json.dumps({"env_steps": (rest + 1) * rollout, "steps_per_second": rate}))


if __name__ == "__main__":
    main()
