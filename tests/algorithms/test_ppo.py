import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

from slipring import ConfigError, launch, load_policy
from slipring.algorithms.advantages import advantages_and_errors
from slipring.envs.spaces import read_actions
from slipring.health.files import read_metrics
from slipring.policies.distributions import ActionDistribution
from slipring.tools.evaluate_run import evaluate
from slipring.tools.export import export
from tests.algorithms.references import as_module, assert_same, random_batch, start
from tests.runs import config, slow

STEP = st.tuples(st.floats(-9, 9), st.floats(0.1, 3), st.sampled_from([1, 1, 1, 2, 2**50]))


@given(st.lists(STEP, min_size=1, max_size=40), st.floats(0, 1), st.booleans())
def test_gae_and_v_trace_equal_their_definitions(steps, decay, corrected):
    errors, ratios, gaps = zip(*steps, strict=True)
    weights = [min(1, ratio) if corrected else 1 for ratio in ratios]

    def change(t):
        """The sum over the rest of t's unbroken run of steps, as the V-trace paper writes it."""
        end = next((k for k in range(t + 1, len(steps)) if gaps[k] != 1), len(steps))
        return sum(
            decay ** (k - t) * np.prod(weights[t:k]) * weights[k] * errors[k] for k in range(t, end)
        )

    def advantage(t):
        return errors[t] + (decay * change(t + 1) if gaps[t + 1 : t + 2] == (1,) else 0)

    given = torch.tensor(errors), torch.tensor(gaps).cumsum(0), torch.tensor(decay)
    found = advantages_and_errors(*given, torch.tensor(ratios) if corrected else None)
    for ours, definition in zip(found, (advantage, change), strict=True):
        assert ours.tolist() == pytest.approx([definition(t) for t in range(len(steps))], abs=1e-3)


def test_a_distribution_over_mixed_parts_equals_torchs():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(1)])
    torch.manual_seed(0)
    outputs, log_std = torch.randn(1, 7).expand(20_000, 7), torch.randn(4)
    mask = torch.tensor([False, True, False, False, False]).expand(20_000, 5)
    ours = ActionDistribution(read_actions(space, "env"), outputs, log_std, mask)
    first = distributions.Categorical(logits=outputs[0, :3].masked_fill(mask[0, :3], -torch.inf))
    box = distributions.Normal(outputs[0, 3:5], log_std[1:3].exp())
    last = distributions.Categorical(logits=outputs[0, 5:])
    action = ours.sample(torch.randn(20_000, 7))
    expected = first.log_prob(action[:, 0]) + box.log_prob(action[:, 1:3]).sum(1)
    torch.testing.assert_close(ours.log_prob(action), expected + last.log_prob(action[:, 3]))
    torch.testing.assert_close(
        ours.entropy(), first.entropy() + box.entropy().sum() + last.entropy()
    )
    shares = action[:, 0].long().bincount() / 20_000
    torch.testing.assert_close(shares, first.probs, atol=0.01, rtol=0)
    torch.testing.assert_close(action[:, 1:3].std(0), box.scale, atol=0, rtol=0.03)


@pytest.mark.filterwarnings("ignore")
def test_steps_on_one_rollout_agree_with_stable_baselines3s():
    sb3 = pytest.importorskip("stable_baselines3")
    from tests.algorithms.references import LAYOUT

    layout = type(LAYOUT)(leaves=LAYOUT.leaves, actor=(0, 1), critic=(0, 1))
    keys = {"normalize_returns": False, "max_grad_norm": 0.5, "entropy_weight": 0.01}
    keys |= {"clip_range": 0.05, "gae_lambda": 0.8}
    ppo, state = start(layout, name="ppo", activation="tanh", **keys)
    task = gymnasium.make("Pendulum-v1").unwrapped
    task.observation_space, task.action_space = spaces.Box(-9, 9, (5,)), spaces.Box(-1, 1, (2,))
    options = {"net_arch": [16, 8], "optimizer_kwargs": {"eps": 1e-8}}
    theirs = sb3.PPO(
        "MlpPolicy", task, 0.01, 32, 32, 4, 0.9, 0.8, 0.05, ent_coef=0.01, policy_kwargs=options
    )
    theirs.set_logger(sb3.common.logger.Logger(None, []))
    policy, buffer = theirs.policy, theirs.rollout_buffer
    networks = {
        "actor": torch.nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net),
        "critic": torch.nn.Sequential(*policy.mlp_extractor.value_net, policy.value_net),
    }
    for name, network in networks.items():
        network.load_state_dict(as_module(state, name).state_dict())

    states, steps = torch.randn(33, 5), torch.arange(32)
    done, truncated = steps == 9, steps == 20
    batch = random_batch(
        state=states[:-1],
        next_state=torch.where((done | truncated)[:, None], torch.randn(32, 5), states[1:]),
        done=done,
        truncated=truncated,
    )
    with torch.no_grad():
        values, log_probs, _ = policy.evaluate_actions(batch.state, batch.action)
        following = policy.predict_values(batch.next_state)
    # As its own collection does, where a time limit cuts an episode.
    rewards = batch.reward + 0.9 * truncated * following[:, 0]
    for t in range(32):
        row = (part[t : t + 1].numpy() for part in (batch.state, batch.action, rewards))
        buffer.add(*row, np.array([t in (0, 10, 21)]), values[t], log_probs[t])
    buffer.compute_returns_and_advantage(following[-1], np.array([False]))
    theirs.train()

    rollout = dict(batch.items()) | {"serial": steps + (steps > 9) + (steps > 20)}
    batch.extras.update(ppo.prepare(state, rollout | ppo.assess(state, batch))[1])
    np.testing.assert_allclose(batch.extras["target"], buffer.returns.ravel(), atol=1e-5)
    clipped = []
    for _ in range(4):
        result = ppo.update(state, batch, None)
        state, _ = state | result.changed, clipped.append(result.metrics["clip_fraction"])
    assert clipped[0] == 0 < clipped[-1]
    for name, network in networks.items():
        assert_same(as_module(state, name), network)
    torch.testing.assert_close(state["actor.log_std"], policy.log_std.detach())


def test_the_adaptive_rate_follows_the_kl():
    ppo, state = start(name="ppo", lr_schedule="adaptive", learning_rate=1e-3)
    batch = random_batch(extras=dict.fromkeys(("advantage", "target", "value"), torch.randn(32)))
    log_prob, factors = ppo.assess(state, batch)["log_prob"], []
    for shift in (0.0, 0.05, 0.15, 0.3):
        batch.extras["log_prob"] = log_prob + shift
        factors.append(ppo.update(state, batch, None).changed["rate_factor"].item())
    assert factors == pytest.approx([1, 1.5, 1, 1 / 1.5])


@pytest.mark.parametrize("memory", [slow(None), "lstm"])
def test_the_first_ratio_is_one_in_bf16_and_with_moving_normalisers(run_dir, memory):
    keys = {"epochs": 1, "minibatches": 1, "rollout_steps": 128, "total_steps": 1536}
    keys |= {"hidden_sizes": [64, 64], "precision": "bf16", "compile": memory is None}
    task = ("tasks:Echo", {"observations": "far"})
    launch(config(run_dir, *task, name="ppo", mode="serial", memory=memory, **keys))
    lines = [line for line in read_metrics(run_dir) if "kl" in line]
    assert lines and all(line["kl"] < 1e-7 and line["clip_fraction"] == 0 for line in lines)


ACTIONS = {
    "unbounded": (spaces.Box(-np.inf, np.inf, (2,), np.float32), np.float32([1.5, -2])),
    "multi-discrete": (spaces.MultiDiscrete([3, 2], start=[4, -1]), np.array([6, -1])),
    "nested": (
        spaces.Dict(
            arm=spaces.Box(0, 4, (1,), np.float64),
            hand=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
        ),
        {"arm": np.array([3.0]), "hand": (np.int64(2), np.int8([1, 0]))},
    ),
}


class Aim(gymnasium.Env):
    """Pays for being near one action."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, name):
        self.action_space, best = ACTIONS[name]
        self.best = spaces.flatten(self.action_space, best)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.abs(spaces.flatten(self.action_space, action) - self.best).sum()
        return np.float32([0]), -miss, True, False, {}


def aims(num_envs, name):
    return gymnasium.vector.SyncVectorEnv([lambda: Aim(name)] * num_envs)


@pytest.mark.parametrize(("task", "name"), [*((Aim, name) for name in ACTIONS), (aims, "nested")])
def test_it_learns_in_any_action_space_and_exports_it(run_dir, task, name):
    keys = {"rollout_steps": 32, "total_steps": 3000, "learning_rate": 0.02, "epochs": 4}
    tree = config(
        run_dir, task, {"name": name}, name="ppo", mode="serial", lr_schedule="linear", **keys
    )
    launch(tree, ["algo.name=auto"])
    assert evaluate(run_dir)["mean_return"] > -0.3
    if task is Aim and name == "nested":
        export(run_dir, path := run_dir / "policy.onnx")
        names, x = ["actions_arm", "actions_hand_0", "actions_hand_1"], np.float32([[0]])
        found, actions = (
            onnxruntime.InferenceSession(path).run(names, {"obs": x}),
            load_policy(run_dir)(x),
        )
        for ours, theirs in zip(found, (actions["arm"], *actions["hand"]), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (("tasks:Shop", {"features": False}), {}),
        (("tasks:Echo", {"observations": "everything"}), {"memory": "gru", "sequence_length": 5}),
        (("tasks:Ramp",), {"actor_obs_groups": ["robot.qvel"], "critic_obs_groups": ["robot"]}),
    ],
    ids=["masks", "images", "privileged critic"],
)
def test_it_takes_what_the_other_algorithms_do(run_dir, task, keys):
    """The shop refuses a masked action."""
    summary = launch(config(run_dir, *task, name="appo", mode="serial", **keys))
    assert (summary["updates"], summary["updates_skipped"]) == (20, 0)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "ppo", "tau": 0.1}, "algo.tau: is for sac, .*dqn, and this is ppo"),
        ({"name": "ppo", "minibatches": 3}, "algo.minibatches: must divide the 40 rows"),
        ({"name": "ppo", "memory": "gru"}, "algo.minibatches: .*sequence_length=16"),
        ({"name": "ppo", "initial_replay": "x"}, "training.initial_replay: an on-policy run"),
        ({"epochs": 2}, "algo.epochs: is for ppo and appo, and this is sac"),
        ({"lr_schedule": "adaptive"}, "algo.lr_schedule: adaptive follows the KL"),
        ({"memory": "gru", "sequence_length": 4, "n_step": 2}, "algo.n_step: must be 1"),
        ({"memory": "gru", "sequence_length": 4, "prioritized": True}, "algo.prioritized: "),
    ],
)
def test_what_cannot_work_is_refused_by_name(run_dir, keys, words):
    with pytest.raises(ConfigError, match=words):
        launch(config(run_dir, "tasks:Echo", **keys))
