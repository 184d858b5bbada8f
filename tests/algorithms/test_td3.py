import copy

import pytest
import torch

from slipring import launch, load_replay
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
from tests.runs import config


def test_updates_match_a_plain_reference():
    td3, state = start(name="td3")
    actor, critics = as_module(state, "actor"), twins(state, "critic")
    slow_actor, slow_critics = copy.deepcopy((actor, critics))
    adams = [torch.optim.Adam(module.parameters(), lr=0.01) for module in (critics, actor)]
    for number in range(6):
        batch, noise = random_batch(), 2 * torch.randn(32, 2)
        result = td3.cycle[number % 2](state, batch, noise)
        state |= result.changed
        with torch.no_grad():
            action = slow_actor(batch.next_state[:, 2:]).tanh() + (0.2 * noise).clamp(-0.5, 0.5)
            value = outputs(slow_critics, batch.next_state, action.clamp(-1, 1)).amin(0)
            wanted = batch.reward + ~batch.done * 0.9**batch.time_diff * value
        errors = outputs(critics, batch.state, batch.action) - wanted
        torch.testing.assert_close(result.errors, errors.abs().mean(0).detach())
        before = copy.deepcopy(critics)
        descend(adams[0], 0.5 * errors.square().mean(1).sum())
        if number % 2:
            descend(
                adams[1], -outputs(before, batch.state, actor(batch.state[:, 2:]).tanh())[0].mean()
            )
            follow(slow_actor, actor)
            follow(slow_critics, before)
    for prefix, modules in (("", (actor, critics)), ("target.", (slow_actor, slow_critics))):
        assert_same(as_module(state, f"{prefix}actor"), modules[0])
        assert_same(twins(state, f"{prefix}critic"), modules[1])


def test_each_episode_of_each_environment_has_its_own_scale_of_noise(run_dir):
    keys = {"name": "td3", "exploration_noise": [0.01, 0.2], "learning_rate": 1e-12}
    keys |= {"learning_starts": 0, "total_steps": 4000, "mode": "serial", "updates_per_step": 1}
    launch(config(run_dir, "tasks:Echo", {"constant": 0.0, "limit": 250}, **keys))
    scales = load_replay(run_dir).action.view(4, 250, 4).std(1)
    assert scales.min() > 0.008 and scales.max() < 0.23
    assert min(scales.std(0).mean(), scales.std(1).mean()) == pytest.approx(0.055, abs=0.025)
