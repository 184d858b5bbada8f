import copy
import dataclasses

import pytest
import torch

from slipring import launch, load_policy, load_replay
from slipring.envs.spaces import with_action_info
from slipring.policies.actions import ActionSpec, DiscretePart
from tests.algorithms.references import (
    LAYOUT,
    as_module,
    assert_same,
    descend,
    follow,
    random_batch,
    start,
    twins,
)
from tests.runs import assert_steps_add_up, config
from tests.tasks import Shop

FOUR = ActionSpec(parts=(DiscretePart(count=4),), shape=(), dtype="int64")


def offering(candidates=False):
    shapes = {"action_mask": (4,)} | ({"action_features": (4, 2)} if candidates else {})
    return with_action_info(dataclasses.replace(LAYOUT, critic=LAYOUT.actor), 4, shapes, "env.id")


def row_values(networks, keys, observation, unavailable, candidates):
    """One head's values of one state's four actions."""
    x = (
        observation[2:]
        if candidates is None
        else torch.cat([observation[2:].expand(4, 3), candidates], 1)
    )
    out = networks[0](x) + sum(keys["prior_scale"] * prior(x).detach() for prior in networks[1:])
    if not keys["dueling"]:
        return out.flatten()
    if unavailable.all():
        return torch.zeros(4)
    value, advantage = (
        (out[4], out[:4]) if candidates is None else (out[~unavailable, 1].mean(), out[:, 0])
    )
    return value + advantage - advantage[~unavailable].mean()


@pytest.mark.parametrize(
    "keys",
    [
        {"double": False, "dueling": False},
        {},
        {"target": "sarsa"},
        {"target": "monte_carlo"},
        {"candidates": True, "dueling": False},
        {"candidates": True, "updates": 1},
        {"heads": 3, "prior_scale": 2.0},
    ],
    ids=str,
)
def test_updates_match_a_plain_reference(keys):
    keys = {"double": True, "dueling": True, "target": "max", "heads": 1, "prior_scale": 0} | keys
    featured, heads, updates = keys.pop("candidates", False), keys["heads"], keys.pop("updates", 3)
    dqn, state = start(offering(featured), FOUR, name="dqn", **keys)

    def modules(name):
        return (
            twins(state, name, heads)
            if heads > 1
            else torch.nn.ModuleList([as_module(state, name)])
        )

    q, priors = modules("q"), [modules("prior")] if keys["prior_scale"] else []
    slow, adam = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=0.01)
    for _ in range(updates):
        actions, done = torch.randint(4, (2, 32, 1)), torch.rand(32) < 0.3
        masks = (torch.rand(2, 32, 4) < 0.5).scatter(2, actions, False)
        # A terminal state may offer nothing at all.
        masks[1, done] = True
        goods = torch.randn(2, 32, 4, 2) if featured else [None] * 2
        batch = random_batch(
            action=actions[0].float(),
            next_action=actions[1].float(),
            done=done,
            cum_reward=torch.randn(32),
            weight=torch.rand(32),
            curr_unavailable_actions_mask=masks[0],
            next_unavailable_actions_mask=masks[1],
            curr_available_actions=goods[0],
            next_available_actions=goods[1],
            bootstrap_mask=torch.rand(32, heads) < 0.5 if heads > 1 else None,
        )
        result, loss = dqn.update(state, batch, torch.zeros(32, 0)), 0
        state |= result.changed
        for head in range(heads):
            online, target = ([net[head] for net in (first, *priors)] for first in (q, slow))
            for row in map(batch.__getitem__, range(32)):
                ahead = (
                    row.next_state,
                    row.next_unavailable_actions_mask,
                    row.next_available_actions,
                )
                values = row_values(target, keys, *ahead).detach()
                scores = row_values(online, keys, *ahead) if keys["double"] else values
                chosen = scores.masked_fill(ahead[1], -torch.inf).argmax()
                if keys["target"] == "sarsa" and not row.truncated:
                    chosen = int(row.next_action)
                wanted = row.reward + (0 if row.done else 0.9**row.time_diff * values[chosen])
                wanted = row.cum_reward if keys["target"] == "monte_carlo" else wanted
                now = row.state, row.curr_unavailable_actions_mask, row.curr_available_actions
                if heads == 1 or row.bootstrap_mask[head]:
                    error = row_values(online, keys, *now)[int(row.action)] - wanted
                    loss = loss + row.weight * error**2 / 64
        assert result.metrics["critic_loss"].item() == pytest.approx(loss.item(), rel=1e-4)
        descend(adam, loss)
        follow(slow, q)
    # Dueling over candidates leaves some biases no gradient, and Adam magnifies their rounding.
    if not (featured and keys["dueling"]):
        assert_same(modules("q"), q)
        assert_same(modules("target.q"), slow)


def test_epsilon_falls_with_the_steps_and_is_the_share_of_random_actions():
    keys = {"epsilon_steps": 40, "epsilon": 0.2}
    dqn, state = start(offering(), FOUR, name="dqn", **keys)
    seen = []
    for steps in range(10, 60, 10):
        state["steps_trained"] = torch.tensor(steps)
        state |= dqn.update(
            state, random_batch(action=torch.zeros(32, 1)), torch.zeros(32, 0)
        ).changed
        seen.append(state["epsilon"].item())
    assert seen == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.2])
    mask, same = (
        torch.tensor([[False, True, False, False]]).expand(30_000, 4),
        torch.ones(30_000, 3),
    )
    best = int(dqn.act(state, same, None, mask)[0])
    shares = (
        dqn.act(state, same, torch.randn(30_000, 5), mask).long().flatten().bincount(minlength=4)
        / 30_000
    )
    assert shares.tolist() == pytest.approx(
        [(a != 1) * 0.2 / 3 + 0.8 * (a == best) for a in range(4)], abs=0.01
    )


def test_the_acting_head_lasts_for_an_episode_and_is_drawn_again(run_dir):
    keys = {"heads": 8, "prior_scale": 9, "epsilon": 0, "epsilon_steps": 0, "learning_rate": 1e-12}
    keys |= {"learning_starts": 0, "total_steps": 800, "mode": "serial", "head_probability": 0.25}
    launch(config(run_dir, "tasks:Echo", {"actions": "discrete", "constant": 0.0}, **keys))
    batch = load_replay(run_dir)
    actions = batch.action.view(40, 5, 4)
    assert (actions == actions[:, :1]).all() and (actions[:, 0].std(0) > 0).all()
    assert batch.bootstrap_mask.shape == (800, 8)
    assert batch.bootstrap_mask.float().mean() == pytest.approx(0.25, abs=0.03)


TASKS = [
    ("tasks:Shop", {}),
    *(("tasks:shops", {"mode": m}) for m in ("NEXT_STEP", "SAME_STEP", "DISABLED")),
]


@pytest.mark.parametrize("task", TASKS, ids=str)
def test_masks_and_candidates_go_with_their_states_and_no_masked_action_is_taken(run_dir, task):
    """The environment refuses a masked action, in warm-up as later."""
    launch(config(run_dir, *task, mode="serial", n_step=2, epsilon_steps=100))
    batch = load_replay(run_dir)
    for when, states in (("curr", batch.state), ("next", batch.next_state)):
        masks, goods = zip(*(Shop.offer(die) for die in states[:, 1].tolist()), strict=True)
        assert getattr(batch, f"{when}_unavailable_actions_mask").tolist() == [
            (m == 0).tolist() for m in masks
        ]
        assert getattr(batch, f"{when}_available_actions").tolist() == [g.tolist() for g in goods]


@pytest.mark.parametrize("n_step", [1, 3])
def test_next_action_is_the_one_really_taken(run_dir, n_step):
    summary = launch(
        config(run_dir, "tasks:Shop", mode="serial", num_envs=1, target="sarsa", n_step=n_step)
    )
    batch = load_replay(run_dir)
    going = ~(batch.done | batch.truncated)
    later = (torch.arange(200) + batch.time_diff)[going]
    assert (
        summary["rows_ingested"] == 200 and going.sum() > 20 and not batch.next_action[~going].any()
    )
    assert torch.equal(batch.next_action[going], batch.action[later])


@pytest.mark.parametrize(("task", "n_step"), [(TASKS[0], 1), (TASKS[1], 3)])
def test_cum_reward_is_the_discounted_return_to_the_episodes_end(run_dir, task, n_step):
    keys = {"target": "monte_carlo", "gamma": 0.5, "n_step": n_step, "num_envs": 1}
    summary = launch(config(run_dir, *task, mode="serial", **keys))
    batch, to_come = load_replay(run_dir), 0.0
    assert_steps_add_up(summary)
    assert summary["rows_lost"] == 0 and summary["rows_skipped"] < 5
    for row in map(batch.__getitem__, reversed(range(len(batch)))):
        to_come = row.curr_available_actions[int(row.action), 0] + 0.5 * to_come
        assert row.cum_reward == pytest.approx(to_come)
        to_come = to_come * (row.state[0] > 0)


def test_it_learns_to_take_the_best_candidate(run_dir):
    keys = {"total_steps": 1600, "gamma": 0.1, "learning_rate": 0.01, "batch_size": 32}
    launch(config(run_dir, "tasks:Shop", mode="serial", prioritized=True, **keys))
    policy, action_info = load_policy(run_dir), [Shop.offer(die) for die in range(8)]
    masks, goods = zip(*action_info, strict=True)
    actions = policy([[1, die] for die in range(8)], action_mask=masks, action_features=goods)
    assert [goods[die][a - 10, 0] for die, a in enumerate(actions)] == [
        die // 2 / 4 for die in range(8)
    ]
    with pytest.raises(TypeError, match="needs action_mask"):
        policy([[0, 0]], action_features=goods[:1])
