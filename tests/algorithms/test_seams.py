"""An algorithm from outside the package, with fields, a served extra and a carry of its own."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from slipring import ConfigError, RunFailed, launch, load_policy, load_replay
from slipring.algorithms import Adam, Algorithm, Answer, Network, RowField, Sac, Source, Update
from slipring.configs.objects import name_of
from slipring.tools.evaluate_run import evaluate
from slipring.tools.export import export
from tests.parts import filled_updater
from tests.runs import assert_steps_add_up, config


class Reinforce(Algorithm):
    """A policy gradient on stored actions, corrected by their probability when served."""

    fields = (
        *Algorithm.fields,
        RowField("log_prob", Source.SERVED),
        RowField("wear", Source.WINDOW_SUM, key="wear"),
        RowField("wear_to_come", Source.EPISODE_SUM, key="wear"),
    )
    metrics = ("ratio",)

    @classmethod
    def accepts(cls, actions):
        return all(part.count for part in actions.parts)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.act_noise = self.actions.count
        self.networks = [Network("actor", self.config, self.layout, outputs=self.actions.count)]
        self.adam = Adam("actor", self.config)

    def initial_state(self, generator):
        state = self.networks[0].initial(generator)
        return state | self.adam.initial(state) | {"step": torch.tensor(0)}

    def log_prob(self, logits, action):
        parts = zip(self.actions.mask_columns, self.actions.columns, strict=True)
        return sum(
            logits[:, c].log_softmax(1).gather(1, action[:, a].long())[:, 0] for c, a in parts
        )

    def act(self, weights, observations, noise):
        scores = logits = self.networks[0](weights, observations)
        if noise is not None:
            scores = logits - (-torch.special.log_ndtr(noise)).log()
        action = torch.stack([scores[:, c].argmax(1) for c in self.actions.mask_columns], 1).float()
        return Answer(action, {"log_prob": self.log_prob(logits, action)})

    def update(self, state, batch, noise):
        def loss(weights):
            log_prob = self.log_prob(self.networks[0](weights, batch.state), batch.action)
            ratio = (log_prob - batch.extras["log_prob"]).exp().clamp(max=2)
            gain = batch.reward - batch.extras["wear"]
            return -(ratio * (gain - gain.mean())).mean(), {"ratio": ratio.mean()}

        changed, _, metrics = self.adam.descend(loss, state)
        return Update(changed | self.advance(state, batch), metrics)


class Dials(gymnasium.Env):
    """Each dial pays its setting, and the second wears by twice that."""

    observation_space = spaces.Box(0, 3, (1,), np.float32)
    action_space = spaces.MultiDiscrete([3, 2], start=[5, 0])

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        info = {"wear": 2.0 * action[1]}
        return np.float32([self.steps]), float(action.sum()), self.steps == 3, False, info


def test_its_fields_hold_what_was_served_and_summed(run_dir):
    keys = {"learning_rate": 1e-30, "learning_starts": 0, "gamma": 0.5, "num_envs": 1}
    assert_steps_add_up(launch(config(run_dir, Dials, name=Reinforce, **keys)))
    batch, policy = load_replay(run_dir), load_policy(run_dir)
    algorithm, wear = policy.spec.act.__self__, 2 * batch.action[:, 1]
    logits = algorithm.networks[0](policy._weights, batch.state)
    torch.testing.assert_close(batch.extras["log_prob"], algorithm.log_prob(logits, batch.action))
    assert len(batch.action.unique(dim=0)) == 6 and batch.extras["wear"].equal(wear)
    assert batch.extras["wear_to_come"][::3].equal(wear.view(-1, 3) @ torch.tensor([1, 0.5, 0.25]))


def test_it_learns_from_them_resumes_and_exports(run_dir):
    keys = {"learning_rate": 0.02, "learning_starts": 0, "batch_size": 32, "mode": "serial"}
    launch(config(run_dir, Dials, name=Reinforce, **keys))
    assert launch(run_dir, ["training.total_steps=600"], resume=True)["updates"] == 150
    export(run_dir, path := run_dir / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"obs": np.float32([[0], [2]])})
    assert actions.tolist() == [[7, 0]] * 2 and evaluate(run_dir)["mean_return"] == 21


class Forgetful(Reinforce):
    def act(self, *arguments):
        return super().act(*arguments).action


class Misnamed(Sac):
    fields = (*Sac.fields, "log_prob")


def test_what_is_declared_and_not_given_is_named(tmp_path):
    with pytest.raises(RunFailed, match=r"an Answer with log_prob of shape \[1\]"):
        launch(config(tmp_path / "a", Dials, name=Forgetful, mode="serial"))
    with pytest.raises(ConfigError, match="'log_prob' is not a standard field; declare a RowField"):
        launch(config(tmp_path / "b", name=Misnamed))


class Counts(Sac):
    """Its carry counts the episode's steps, and its action is a tenth of that."""

    carry_size = 1
    fields = (*Sac.fields, RowField("carry", Source.CARRY))

    def act(self, weights, observations, noise, carry):
        return Answer(
            (carry / 10 + 0 * observations[:, :1]).repeat(1, self.actions.size), carry=carry + 1
        )


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_a_carry_starts_again_with_each_episode(run_dir, mode):
    keys = {"name": Counts, "learning_starts": 0, "mode": "serial", "n_step": 2}
    launch(config(run_dir, "counting:vector", {"mode": mode}, **keys))
    batch = load_replay(run_dir)
    assert batch.extras["carry"][:, 0].equal(batch.state["id"][:, 2].float())
    torch.testing.assert_close(batch.action[:, :1], batch.extras["carry"] / 10)


def test_a_loaded_policy_an_evaluation_and_an_export_keep_the_carry(run_dir):
    launch(config(run_dir, "tasks:Echo", name=Counts, mode="serial"))
    policy, x = load_policy(run_dir), np.zeros((2, 1), np.float32)
    policy(x), policy.reset([True, False])
    assert policy(x)[:, 0].tolist() == pytest.approx([0, 0.1])
    assert evaluate(run_dir)["returns"] == pytest.approx([1.0] * 10)
    export(run_dir, path := run_dir / "policy.onnx")
    inputs = {"obs": x, "state_in": np.float32([[3], [0]])}
    actions, carry = onnxruntime.InferenceSession(path).run(["actions", "state_out"], inputs)
    assert actions[:, 0].tolist() == pytest.approx([0.3, 0]) and carry.tolist() == [[4], [1]]


class Normed(torch.nn.Sequential):
    def __init__(self, inputs, outputs, hidden_sizes):
        super().__init__(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, outputs))


class KeepsStatistics(Sac):
    def update(self, state, batch, noise):
        result = super().update(state, batch, noise)
        _, statistics = self.actor.training_pass(state, batch.state)
        return result._replace(changed=result.changed | statistics)


@pytest.mark.slow
def test_a_training_pass_returns_batch_norms_statistics_and_changes_none(run_dir):
    keys = {"name": KeepsStatistics, "network": name_of(Normed)}
    updater = filled_updater(run_dir, "tasks:Echo", **keys)
    updater.compile(pytest.fail)
    assert updater.state["fixed.actor.0.running_mean"] == 0
    updater.update(0)
    seen = updater._spec.schema.unpack(updater.rows, list)["state"][0]
    assert updater.state["fixed.actor.0.running_mean"].item() == pytest.approx(
        0.1 * seen.mean().item()
    )
    assert updater.state["fixed.critic.0.0.running_mean"].tolist() == [0, 0]
