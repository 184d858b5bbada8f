"""TorchRL's SAC update alone, with no collecting: the most that a run of it could reach.

python -m benchmarks.peers.torchrl_sac torchrl SETTINGS_JSON SUMMARY_FILE
"""

import json
import sys
import time
from pathlib import Path

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

UPDATES = 400


def make_env(task):
    return TransformedEnv(GymEnv(task), DoubleToFloat())


def make_actor(env, hidden):
    inputs, outputs = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    layers = MLP(inputs, 2 * outputs, num_cells=hidden, activation_class=torch.nn.ReLU)
    network = torch.nn.Sequential(layers, NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal
    )


def main():
    settings, out = json.loads(sys.argv[2]), Path(sys.argv[3])
    algo, env = settings["algo"], make_env(settings["env"]["id"])
    rows = env.rollout(300, break_when_any_done=False)
    inputs = rows["observation"].shape[-1] + rows["action"].shape[-1]
    layers = MLP(inputs, 1, num_cells=algo["hidden_sizes"], activation_class=torch.nn.ReLU)
    loss = SACLoss(
        make_actor(env, algo["hidden_sizes"]), ValueOperator(layers, ["observation", "action"])
    )
    loss.make_value_estimator(gamma=algo["gamma"])
    targets = SoftUpdate(loss, tau=algo["tau"])
    adam = torch.optim.Adam(loss.parameters(), algo["learning_rate"], fused=True)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=algo["batch_size"])
    replay.extend(rows)
    for number in range(-20, UPDATES):
        if number == 0:
            began = time.monotonic()
        losses = loss(replay.sample())
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        adam.step()
        adam.zero_grad()
        targets.step()
    rate = UPDATES / (time.monotonic() - began)
    steps = rate * algo["num_envs"] / algo["updates_per_step"]
    out.write_text(
        json.dumps({"updates_per_second": rate, "steps_per_second": steps, "env_steps": 0})
    )


if __name__ == "__main__":
    main()
