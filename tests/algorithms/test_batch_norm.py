"""Batch norm, residual blocks and unit norms, against FlashSAC's update on torch's own modules."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from slipring.algorithms import reward_normalizer
from slipring.policies.batch_norm import batch_norm, initial_statistics, training_mode
from tests.algorithms.references import descend, random_batch, start
from tests.algorithms.test_sac import ATOMS, project

KEYS = {"atoms": 9, "value_range": (-3, 5), "hidden_sizes": (8, 8), "normalize_rewards": False}


class Net(nn.Module):
    """One copy of a network of `state`."""

    def __init__(self, state, name, twin, residual):
        super().__init__()
        own = {
            key.removeprefix(f"{name}."): value[... if twin is None else twin]
            for key, value in state.items()
            if key.startswith(f"{name}.")
        }
        self.residual, last = residual, 5 if residual else 2
        self.weights = nn.ParameterList(own[f"{i}.weight"].clone() for i in range(last + 1))
        self.bias = nn.Parameter(own[f"{last}.bias"].clone())
        widths = [own[f"{i}.scale"].shape[1] for i in range(last)]
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths)
        self.rms = nn.RMSNorm(8, 1e-6) if residual else nn.Identity()

    def layer(self, index, x):
        return self.norms[index](x @ self.weights[index]).relu()

    def forward(self, x):
        if self.residual:
            x = self.norms[0](x) @ self.weights[0]
            x = x + self.layer(2, self.layer(1, x))
            x = x + self.layer(4, self.layer(3, x))
        else:
            x = self.layer(1, self.layer(0, x))
        return self.rms(x) @ self.weights[-1] + self.bias

    @torch.no_grad()
    def rescale(self):
        for weight in self.weights:
            weight /= weight.norm(dim=0)
        for norm in [*self.norms, *[self.rms] * self.residual]:
            length = torch.cat([*norm.parameters()]).norm() / math.sqrt(len(norm.weight))
            for parameter in norm.parameters():
                parameter /= length


def train(net, x):
    """Running statistics are plain means of the batches so far, and variances are not corrected."""
    seen = []
    hooks = [
        norm.register_forward_pre_hook(lambda n, x: seen.append((n, x[0]))) for norm in net.norms
    ]
    before = {norm: (norm.running_mean.clone(), norm.running_var.clone()) for norm in net.norms}
    outputs = net.train()(x)
    for hook, (norm, values) in zip(hooks, seen, strict=True):
        hook.remove()
        share, (mean, variance) = 1 / int(norm.num_batches_tracked), before[norm]
        norm.running_mean = mean.lerp(values.detach().mean(0), share)
        norm.running_var = variance.lerp(values.detach().var(0, correction=0), share)
    net.eval()
    return outputs


def sample(outputs, noise):
    mean, raw = outputs.chunk(2, 1)
    normal = Normal(mean.double(), (-4 + 6 * raw.tanh()).exp().double())
    drawn = normal.loc + normal.scale * noise
    squash = torch.distributions.TanhTransform().log_abs_det_jacobian(drawn, None)
    return drawn.tanh().float(), (normal.log_prob(drawn) - squash).sum(1).float()


def critic_input(observations, actions):
    return torch.cat([observations[:, 2:], observations[:, :2], actions], 1)


@pytest.mark.parametrize(("network", "targets"), [("residual", True), ("mlp", False)])
def test_updates_agree_with_torch_s_modules(network, targets):
    algorithm, state = start(name="flashsac", network=network, target_critics=targets, **KEYS)
    assert any(name.startswith("target.") for name in state) == targets
    actor = Net(state, "actor", None, network == "residual").eval()
    critics = nn.ModuleList(Net(state, "critic", twin, network == "residual") for twin in (0, 1))
    slow = copy.deepcopy(critics)
    adams = [torch.optim.Adam(module.parameters(), 0.01) for module in (critics, actor)]
    for _ in range(3):
        batch, noise, alpha = random_batch(), torch.randn(32, 4), state["log_temperature"].exp()
        state |= algorithm.update(state, batch, noise).changed

        with torch.no_grad():
            action, log_prob = sample(actor(batch.next_state[:, 2:]), noise[:, 2:])
        pairs = (batch.state, batch.action), (batch.next_state, action)
        joint = torch.cat([critic_input(*pair) for pair in pairs])
        before = copy.deepcopy(critics).eval()
        logits = torch.stack([train(critic, joint) for critic in critics])
        with torch.no_grad():
            ahead = torch.stack([net.train()(joint) for net in slow]) if targets else logits
            chances = ahead[:, 32:].softmax(-1)
            chances = chances[(chances @ ATOMS).argmin(0), range(32)]
        factor = ~batch.done * 0.9**batch.time_diff
        moved = batch.reward[:, None] + factor[:, None] * (ATOMS - alpha * log_prob[:, None])
        losses = -(project(moved, chances) * logits[:, :32].log_softmax(-1)).sum(-1)
        descend(adams[0], losses.mean(1).sum())
        for critic in critics:
            critic.rescale()
        for old, new in zip(slow.parameters(), critics.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)

        action, log_prob = sample(train(actor, batch.state[:, 2:]), noise[:, :2])
        q = [critic(critic_input(batch.state, action)).softmax(-1) @ ATOMS for critic in before]
        descend(adams[1], (alpha * log_prob - torch.minimum(*q)).mean())
        actor.rescale()

    probe, actions = torch.randn(16, 5), torch.rand(16, 2)
    acting = algorithm.act(algorithm.policy_weights(state), probe[:, 2:], None)
    torch.testing.assert_close(acting, actor(probe[:, 2:])[:, :2].tanh(), atol=2e-3, rtol=0)
    values = [critic(critic_input(probe, actions)).softmax(-1) @ ATOMS for critic in critics]
    ours = algorithm.critic.values(state, probe, actions)
    torch.testing.assert_close(ours, torch.stack(values), atol=2e-3, rtol=0)
    assert state["target_entropy"] == pytest.approx(2 * -0.478, abs=0.002)


def test_running_statistics_start_at_the_first_batch_and_then_forget():
    state = initial_statistics("a", (1, 1)) | {"a.scale": torch.ones(1), "a.shift": torch.zeros(1)}
    means = []
    for level in [1000.0] * 200 + [0.0] * 100:
        with training_mode() as statistics:
            batch_norm(state, "a", level + torch.tensor([[-2.0], [2.0]]))
        state |= statistics
        means.append(state["fixed.a.mean"].item())
    assert means[0] == 1000 and means[-1] == pytest.approx(1000 * 0.99**100, rel=1e-4)
    assert batch_norm(state, "a", torch.tensor([[means[-1] + 2]])).item() == pytest.approx(1, 1e-3)


def test_td3_takes_the_same_parts():
    keys = {"network": "residual", "batch_norm": True, "unit_norm": True}
    algorithm, state = start(name="td3", **keys, **KEYS)
    new = state | algorithm.update(state, random_batch(), torch.randn(32, 2)).changed
    for name in ("actor", "critic"):
        assert not torch.equal(new[f"{name}.1.weight"], state[f"{name}.1.weight"])
        assert torch.allclose(new[f"{name}.1.weight"].norm(dim=-2), torch.tensor(1.0))
        assert new[f"fixed.{name}.1.mean"].abs().sum() > 0
    probe = torch.randn(4, 5), torch.rand(4, 2)
    first = algorithm.critic.first_value(new, *probe)
    torch.testing.assert_close(first, algorithm.critic.values(new, *probe)[0])


@pytest.mark.parametrize(
    ("returns", "rewards", "divisor"),
    [
        ([-3.0, 3.0], [0.0, 1.0], 3),
        ([99.0, 101.0], [1.0, 1.0], 101 / 5),
        # A reward in a row's later steps.
        ([0.0, 0.0], [0.0, -10.0], 2),
    ],
)
def test_rewards_are_divided_by_the_spread_or_the_peak_of_returns(returns, rewards, divisor):
    batch = torch.tensor(returns), torch.tensor(rewards), torch.tensor(1)
    state = reward_normalizer.observe(reward_normalizer.initial(), *batch)
    assert reward_normalizer.factor(state).item() == pytest.approx(1 / divisor)
