"""A step that raises or is not finite costs its episode, and nothing else."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from slipring import RunFailed, launch, load_policy, load_replay
from slipring.configs import AlgoConfig, EnvConfig
from slipring.configs.objects import name_of
from slipring.envs.probe import spaces_of
from slipring.envs.source import EnvSource
from slipring.envs.spaces import observation_layout, read_actions
from tests.runs import assert_steps_add_up, config

FAULTS = ("nan observation", "inf reward", "raise", "raise in reset", "nan in reset", "break")


class Flaky(gymnasium.Env):
    """Counts to ten, for a reward of 1 a step. Commits `fault` once in `every` steps."""

    observation_space = gymnasium.spaces.Box(0, 10, (1,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, fault, every=37):
        self.fault, self.every, self.taken, self.due = fault, every, 0, None

    def reset(self, *, seed=None, options=None):
        if seed is not None and not self.taken:
            self.taken = seed % 5
        due, self.due, self.count = self.due, self.due if self.due == "break" else None, 0
        if due in ("raise in reset", "break"):
            raise OSError("the socket closed")
        return np.float32([np.nan if due == "nan in reset" else 0]), {}

    def step(self, action):
        self.taken, self.count = self.taken + 1, self.count + 1
        fault = self.fault if self.taken % self.every == 0 else None
        self.due = fault or self.due
        if fault in ("raise", "break"):
            raise OSError("the socket closed")
        observation = np.float32([np.nan if fault == "nan observation" else self.count])
        return observation, np.inf if fault == "inf reward" else 1.0, False, self.count == 10, {}


def vector(num_envs, mode, fault, every=37, wrapped=False, processes=False):
    kind, members = AsyncVectorEnv if processes else SyncVectorEnv, [lambda: Flaky(fault, every)]
    env = kind(members * num_envs, autoreset_mode=AutoresetMode[mode])
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(env) if wrapped else env


class Whole(gymnasium.vector.VectorEnv):
    """Resets only as a whole, as EnvPool does."""

    def __init__(self, num_envs, fault, every=37):
        self.inner, self.num_envs = vector(num_envs, "NEXT_STEP", fault, every), num_envs
        self.single_observation_space = Flaky.observation_space
        self.single_action_space = Flaky.action_space
        self.step = self.inner.step

    def reset(self, *, seed):
        return self.inner.reset(seed=seed)


KINDS = {
    "single": (Flaky, {}),
    "next step": (vector, {"mode": "NEXT_STEP"}),
    "same step": (vector, {"mode": "SAME_STEP"}),
    "disabled": (vector, {"mode": "DISABLED"}),
    "wrapped": (vector, {"mode": "NEXT_STEP", "wrapped": True}),
    "wrapped, disabled": (vector, {"mode": "DISABLED", "wrapped": True}),
    "whole": (Whole, {}),
}


def build(kind, count, **kwargs):
    """Without a launch, and so without a process for the probe."""
    factory, own = KINDS[kind]
    observed, acted = spaces_of(Flaky(None))
    source = EnvSource(
        config=EnvConfig(factory=name_of(factory), kwargs=own | kwargs),
        layout=observation_layout(observed, AlgoConfig(), "env"),
        actions=read_actions(acted, "env"),
        device="cpu",
        max_bad_share=0.5,
    )
    return source.build(count)


@pytest.mark.parametrize("kind", KINDS)
@given(fault=st.sampled_from(FAULTS), every=st.integers(25, 50), count=st.integers(1, 4))
def test_every_transition_is_true_and_every_scored_episode_whole(kind, fault, every, count):
    env = build(kind, count, fault=fault, every=every)
    state, returns, scored = env.reset(0).view(np.float32)[:, 0].copy(), np.zeros(count), 0
    for _ in range(150):
        step = env.step(np.zeros((count, 1), np.float32))
        resetting, missing_final_obs, dropped = (
            np.zeros(count, bool) if mask is None else mask
            for mask in (step.resetting, step.missing_final_obs, step.dropped)
        )
        usable, over = ~resetting & ~missing_final_obs, step.over
        assert (step.outcome.view(np.float32)[usable, 0] == state[usable] + 1).all()
        returns += np.where(resetting, 0, step.score)
        assert (step.reward[usable] == 1).all() and (returns[over] == 10).all()
        returns[over | dropped], scored = 0, scored + over.sum()
        state = step.observation.view(np.float32)[:, 0].copy()
        assert np.isfinite(state).all()
    assert scored >= 3


@pytest.mark.parametrize(
    ("factory", "kwargs", "keys"),
    [
        (Flaky, {"fault": "nan observation"}, {"mode": "serial", "n_step": 3}),
        (Flaky, {"fault": "inf reward"}, {"mode": "serial", "normalize_observations": True}),
        (Flaky, {"fault": "break"}, {"eval_interval": 300, "eval_episodes": 8}),
        (vector, {"fault": "raise", "mode": "NEXT_STEP", "processes": True}, {"mode": "serial"}),
    ],
    ids=["nan", "inf", "rebuilt", "in a worker of the vector"],
)
def test_a_flaky_environment_finishes_with_true_numbers(run_dir, capfd, factory, kwargs, keys):
    summary = launch(config(run_dir, factory, kwargs, total_steps=600, max_bad_share=0.2, **keys))
    assert_steps_add_up(summary)
    assert (summary["restarts"], summary["rows_lost"], summary["mean_return"]) == (0, 0, 10)
    assert summary["episodes_dropped"] == summary["rows_skipped"] >= 12
    assert summary["eval_return"] == (10 if "eval_interval" in keys else None)
    batch = load_replay(run_dir)
    assert torch.equal(batch.next_state[:, 0], batch.state[:, 0] + batch.time_diff)
    assert not batch.done.any() and load_policy(run_dir)(batch.state).isfinite().all()
    assert capfd.readouterr().err.count("Such episodes are dropped") == 1


def test_the_first_bad_step_is_named_and_saved(run_dir, capfd):
    launch(config(run_dir, Flaky, {"fault": "nan observation"}, mode="serial", max_bad_share=0.05))
    (evidence,) = run_dir.glob("logs/*.npz")
    said = capfd.readouterr().err
    assert f"observation 'obs' is not finite; the step is saved in {evidence}" in said
    assert np.isnan(np.load(evidence)["next_state.obs"]).all()


@pytest.mark.parametrize("mode", ["serial", "async"])
def test_too_many_bad_steps_fail_the_run_and_keep_its_rows(run_dir, mode):
    keys = {"total_steps": 10**6, "learning_starts": 10**6, "max_bad_share": 0.05, "mode": mode}
    with pytest.raises(RunFailed, match=r"max_bad_share=0.05 allows.*the socket closed") as caught:
        launch(config(run_dir, Flaky, {"fault": "raise", "every": 4}, **keys))
    assert caught.value.summary["restarts"] == 0
    assert len(load_replay(run_dir)) == caught.value.summary["rows_ingested"] > 100
