import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from slipring import launch
from slipring.policies.normalizer import Normalizer
from slipring.storage import checkpoints
from tests.algorithms.references import (
    as_module,
    assert_same,
    descend,
    follow,
    outputs,
    random_batch,
    start,
    twins,
)
from tests.parts import filled_updater
from tests.runs import config

ATOMS = torch.linspace(-3, 5, 9)


def project(values, chances):
    """One row and one atom at a time, as the categorical algorithm is usually written."""
    spread = torch.zeros_like(chances)
    for row in range(len(values)):
        for value, chance in zip(values[row].clamp(-3, 5).tolist(), chances[row], strict=True):
            low, high = math.floor(value + 3), math.ceil(value + 3)
            spread[row, low] += chance * (high - value - 3 + (low == high))
            spread[row, high] += chance * (value + 3 - low)
    return spread


class Reference:
    """SAC as textbooks write it, on modules, distributions and `torch.optim`."""

    def __init__(self, state, config):
        self.config, self.multiplier = config, 0.5
        self.shape = {"activation": nn.SiLU if config.activation == "silu" else nn.ReLU}
        self.actor = as_module(state, "actor", **self.shape)
        names = ["critic", "cost_critic"][: 1 + bool(config.cost_budget)]
        self.critics = {name: twins(state, name, **self.shape) for name in names}
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(state["log_temperature"].clone())
        options = {"lr": 0.01, "betas": config.adam_betas}
        self.optimizers = {
            name: torch.optim.AdamW(
                module.parameters(), weight_decay=config.weight_decay, **options
            )
            for name, module in (self.critics | {"actor": self.actor}).items()
        } | {"alpha": torch.optim.Adam([self.log_alpha], **options)}

    def sample(self, observations, noise):
        mean, log_std = self.actor(observations[:, 2:]).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        raw = mean + normal.scale * noise
        log_prob = normal.log_prob(raw) - (1 - raw.double().tanh() ** 2).log().float()
        return raw.tanh(), log_prob.sum(1)

    def q(self, critics, observations, actions):
        found = outputs(critics, observations, actions)
        return found.softmax(-1) @ ATOMS if self.config.atoms else found

    def update(self, batch, noise, with_actor):
        alpha, factor = self.log_alpha.exp().detach(), ~batch.done * 0.9**batch.time_diff
        weight = 1 if batch.weight is None else batch.weight
        reward = (
            batch.reward - self.multiplier * batch.cost if self.config.cost_budget else batch.reward
        )
        reward = reward * self.config.reward_scale
        with torch.no_grad():
            action, log_prob = self.sample(batch.next_state, noise[:, 2:])
            value, worse = self.q(self.targets["critic"], batch.next_state, action).min(0)
            ahead = outputs(self.targets["critic"], batch.next_state, action)[worse, range(32)]
        now = outputs(self.critics["critic"], batch.state, batch.action)
        if self.config.atoms:
            moved = reward[:, None] + factor[:, None] * (ATOMS - alpha * log_prob[:, None])
            losses = -(project(moved, ahead.softmax(-1)) * now.log_softmax(-1)).sum(-1)
        else:
            losses = 0.5 * (now - reward - factor * (value - alpha * log_prob)).square()
        before = copy.deepcopy(self.critics["critic"])
        descend(self.optimizers["critic"], (weight * losses).mean(1).sum())
        if self.config.cost_budget:
            self.constrain(batch, action, factor)
        for name, critics in self.critics.items():
            follow(self.targets[name], critics)
        if with_actor:
            action, log_prob = self.sample(batch.state, noise[:, :2])
            q = self.q(before, batch.state, action).min(0).values
            descend(self.optimizers["actor"], (weight * (alpha * log_prob - q)).mean())
            descend(self.optimizers["alpha"], -(self.log_alpha * (log_prob.detach() - 2)).mean())

    def constrain(self, batch, action, factor):
        critics, budget = self.critics["cost_critic"], self.config.cost_budget
        with torch.no_grad():
            wanted = batch.cost + factor * outputs(
                self.targets["cost_critic"], batch.next_state, action
            ).amax(0)
            estimate = 0.1 * outputs(critics, batch.next_state, action).amax(0).mean().item()
        errors = outputs(critics, batch.state, batch.action) - wanted
        descend(self.optimizers["cost_critic"], 0.5 * errors.square().mean(1).sum())
        self.multiplier = min(
            max(self.multiplier + 0.2 * max(-1, min(1, estimate / budget - 1)), 0), 1
        )


LARGE_BATCH = {"atoms": 9, "value_range": (-3, 5), "layer_norm": True, "activation": "silu"}
LARGE_BATCH |= {
    "actor_interval": 3,
    "weight_decay": 0.1,
    "adam_betas": (0.9, 0.95),
    "reward_scale": 2,
}
PRICED = {"multiplier_rate": 0.2, "max_multiplier": 1.0}


@pytest.mark.parametrize(
    ("keys", "weighted", "multiplier"),
    [
        ({}, False, None),
        ({}, True, None),
        (LARGE_BATCH, True, None),
        ({"cost_budget": 1e-4, **PRICED}, False, 1),
        ({"cost_budget": 9.0, **PRICED}, False, 0),
    ],
    ids=["plain", "weighted", "large batch", "over budget", "under budget"],
)
def test_updates_match_a_plain_reference(keys, weighted, multiplier):
    sac, state = start(name="sac", initial_temperature=0.5, **keys)
    reference, state["multiplier"] = Reference(state, sac.config), torch.tensor(0.5)
    for number in range(6):
        batch = random_batch(cost=torch.rand(32) + 1, weight=torch.rand(32) if weighted else None)
        noise, interval = torch.randn(32, 4), keys.get("actor_interval", 1)
        state |= sac.cycle[number % interval](state, batch, noise).changed
        reference.update(batch, noise, with_actor=(number + 1) % interval == 0)
    assert_same(as_module(state, "actor"), reference.actor)
    for name, critics in reference.critics.items():
        assert_same(twins(state, name), critics)
        assert_same(twins(state, f"target.{name}"), reference.targets[name])
    assert state["log_temperature"] == pytest.approx(reference.log_alpha.item(), abs=1e-5)
    if multiplier is not None:
        assert state["multiplier"].item() == reference.multiplier == multiplier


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


def test_gradients_are_clipped_and_the_critic_has_its_own_rate():
    sac, state = start(name="sac", max_grad_norm=1e-3, critic_learning_rate=0.05)
    changed = sac.update(state, random_batch(), torch.randn(32, 4)).changed
    for name, rate in (("actor", 0.01), ("critic", 0.05)):
        moments = [m.flatten() for key, m in changed.items() if key.startswith(f"adam.m.{name}.")]
        assert torch.cat(moments).norm() / 0.1 == pytest.approx(1e-3, rel=1e-3)
        step = (changed[f"{name}.2.bias"] - state[f"{name}.2.bias"]).abs().max()
        assert step == pytest.approx(rate, rel=1e-2)


@pytest.mark.parametrize(("schedule", "factor"), [("linear", 0.75), ("cosine", 0.85355)])
def test_a_schedule_depends_only_on_the_updates_made(run_dir, schedule, factor):
    updater = filled_updater(run_dir, lr_schedule=schedule, learning_rate=0.01)
    before = updater.state["actor.1.bias"].clone()
    updater.update(10)
    step = (updater.state["actor.1.bias"] - before).abs().max()
    assert step == pytest.approx(0.01 * factor, rel=1e-3)
