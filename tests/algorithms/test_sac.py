import copy

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from slipring import TransitionBatch, launch
from slipring.algorithms import make_algorithm
from slipring.configs import AlgoConfig
from slipring.data.layout import ObservationLayout, pack_columns
from slipring.policies.actions import ActionBounds
from slipring.policies.normalizer import Normalizer
from slipring.runtime import checkpoints
from tests.runs import config

# The actor sees b; the critic sees b and then a.
LEAVES = pack_columns({("a",): ((2,), "float32"), ("b",): ((3,), "float32")})
LAYOUT = ObservationLayout(leaves=LEAVES, actor=(1,), critic=(1, 0))
ACTIONS = ActionBounds(low=(-1, -1), high=(1, 1), shape=(2,), dtype="float32")


def as_module(state, name, twin=None):
    layers = []
    for layer in range(3):
        weight, bias = (state[f"{name}.{layer}.{part}"] for part in ("weight", "bias"))
        weight, bias = (weight, bias) if twin is None else (weight[twin], bias[twin])
        linear = nn.Linear(*weight.shape)
        linear.load_state_dict({"weight": weight.T, "bias": bias[0]})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Reference:
    """SAC as textbooks write it, on modules, distributions and `torch.optim`."""

    def __init__(self, state):
        self.actor = as_module(state, "actor")
        self.critics = nn.ModuleList(as_module(state, "critic", twin) for twin in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(state["log_temperature"].clone())
        groups = (self.critics.parameters(), self.actor.parameters(), [self.log_alpha])
        self.optimizers = [torch.optim.Adam(group, lr=0.01) for group in groups]

    def sample(self, observations, noise):
        mean, log_std = self.actor(observations[:, 2:]).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        raw = mean + normal.scale * noise
        return raw.tanh(), (normal.log_prob(raw) - (1 - raw.double().tanh() ** 2).log()).sum(1)

    def q(self, critics, observations, actions):
        inputs = torch.cat([observations[:, 2:], observations[:, :2], actions], 1)
        return torch.stack([critic(inputs)[:, 0] for critic in critics])

    def descend(self, index, loss):
        self.optimizers[index].zero_grad()
        loss.backward()
        self.optimizers[index].step()

    def update(self, batch, noise):
        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            action, log_prob = self.sample(batch.next_state, noise[:, 2:])
            value = self.q(self.targets, batch.next_state, action).min(0).values - alpha * log_prob
            wanted = batch.reward + ~batch.done * 0.9**batch.time_diff * value
        errors = self.q(self.critics, batch.state, batch.action) - wanted
        self.descend(0, 0.5 * sum(error.square().mean() for error in errors))
        action, log_prob = self.sample(batch.state, noise[:, :2])
        q = self.q(self.critics, batch.state, action).min(0).values
        self.descend(1, (alpha * log_prob - q).mean())
        self.descend(2, -(self.log_alpha * (log_prob.detach() - 2)).mean())
        for target, weight in zip(
            self.targets.parameters(), self.critics.parameters(), strict=True
        ):
            target.data = 0.9 * target.data + 0.1 * weight.data


def test_updates_match_a_plain_reference():
    torch.manual_seed(0)
    keys = {"learning_rate": 0.01, "gamma": 0.9, "tau": 0.1, "initial_temperature": 0.5}
    sac = make_algorithm(AlgoConfig(name="sac", hidden_sizes=(16, 8), **keys), LAYOUT, ACTIONS)
    state = sac.initial_state(torch.Generator().manual_seed(0))
    state |= {name: torch.tensor(value) for name, value in sac.hyperparameters().items()}
    reference = Reference(state)
    for _ in range(5):
        batch = TransitionBatch(
            state=torch.randn(32, 5),
            next_state=torch.randn(32, 5),
            action=torch.rand(32, 2),
            reward=torch.randn(32),
            done=torch.rand(32) < 0.3,
            truncated=torch.rand(32) < 0.3,
            time_diff=torch.randint(1, 4, (32,)),
        )
        noise = torch.randn(32, 4)
        state |= sac.update(state, batch, noise)[0]
        reference.update(batch, noise)
    pairs = [(as_module(state, "actor"), reference.actor)]
    for twin in range(2):
        pairs += [(as_module(state, "critic", twin), reference.critics[twin])]
        pairs += [(as_module(state, "target.critic", twin), reference.targets[twin])]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
    assert state["log_temperature"] == pytest.approx(reference.log_alpha.item(), abs=1e-5)


def test_the_normaliser_gives_the_statistics_of_all_it_has_seen():
    normalizer = Normalizer(name="n", size=2, enabled=True)
    state = normalizer.initial()
    data = torch.randn(640, 2, generator=torch.Generator().manual_seed(0)).sort(0).values * 3 + 1000
    for number, batch in enumerate(data.split(32), 1):
        state = normalizer.observe(state, batch, torch.tensor(number))
    expected = (data.double() - data.double().mean(0)) / data.double().std(0, correction=0)
    torch.testing.assert_close(normalizer(state, data), expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_time_limit_bootstraps(run_dir, n_step):
    """With reward 1 and gamma 0.9, Q is 10. Ending at the limit of 5 would make it under 4.1."""
    keys = {"gamma": 0.9, "tau": 0.2, "learning_rate": 0.02, "initial_temperature": 1e-9}
    keys |= {"updates_per_step": 8, "total_steps": 340, "n_step": n_step, "target_entropy": -100}
    launch(config(run_dir, "tasks:Echo", {"constant": 1.0}, mode="serial", **keys))
    sac_state = next(checkpoints.readable(run_dir)).state()
    hidden = (sac_state["critic.0.bias"]).relu()
    q = hidden @ sac_state["critic.1.weight"] + sac_state["critic.1.bias"]
    assert q.flatten().tolist() == pytest.approx([10, 10], abs=0.3)
