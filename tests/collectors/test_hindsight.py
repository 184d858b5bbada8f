import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from slipring import ConfigError, evaluate, launch, load_replay
from slipring.configs.loader import load_config
from slipring.runtime.plan import make_plan
from tests.runs import assert_steps_add_up, config

LIMIT, GAMMA = 7, 0.5


def path_of(episode):
    """An episode's places. It ignores its actions, so any row can be worked out again."""
    return np.random.default_rng(episode).integers(5, size=LIMIT + 1)


def crashes(episode, step):
    return (episode + step) % 11 == 0


class Wander(gymnasium.Env):
    """Pays 1 at its goal, less a toll from `info`. A crash costs 3 more, and ends the episode."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        {
            name: spaces.Box(0, 1e6, (1,))
            for name in ("achieved_goal", "desired_goal", "episode", "t")
        }
    )

    def __init__(self, ends=True):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(10**6)), 0
        return self.observe(), {}

    def observe(self):
        values = path_of(self.episode)[self.t], self.episode % 5, self.episode, self.t
        return {k: np.float32([v]) for k, v in zip(self.observation_space, values, strict=True)}

    def step(self, action):
        self.t += 1
        seen, info, crashed = self.observe(), {"toll": self.t / 8}, crashes(self.episode, self.t)
        goals = seen["achieved_goal"], seen["desired_goal"]
        reward = self.compute_reward(*goals, info) - 3 * crashed
        ended = crashed or self.compute_terminated(*goals, info)
        return seen, reward, ended, self.t == LIMIT, info

    def compute_reward(self, achieved, desired, info):
        tolls = info["toll"] if isinstance(info, dict) else np.array([i["toll"] for i in info])
        return (achieved == desired).all(-1) - tolls

    def compute_terminated(self, achieved, desired, info):
        # Like those of Gymnasium-Robotics' mazes, it gives one answer for a batch.
        return self.ends and bool((achieved == desired).all())


class OneAtATime(Wander):
    def compute_reward(self, achieved, desired, info):
        return float((achieved == desired).all()) - info["toll"]


def wanderers(num_envs, mode, ends):
    return SyncVectorEnv([lambda: Wander(ends)] * num_envs, autoreset_mode=AutoresetMode[mode])


def expected(episode, t, goal, n_step, ends):
    """The reward, span, end and truncation of a row, by stepping through it."""
    places, total = path_of(episode), 0
    for span in range(1, n_step + 1):
        at = t + span
        total += GAMMA ** (span - 1) * ((places[at] == goal) - at / 8 - 3 * crashes(episode, at))
        done = crashes(episode, at) or (ends and places[at] == goal)
        last = at == LIMIT or (ends and places[at] == episode % 5)
        if done or last:
            break
    return total, span, done, last and not done


@settings(max_examples=12)
@given(
    st.sampled_from([Wander, OneAtATime, "SAME_STEP", "NEXT_STEP", "DISABLED"]),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_row_is_what_the_task_would_have_given_for_its_goal(
    tmp_path_factory, kind, n_step, ends
):
    task = (wanderers, {"mode": kind, "ends": ends}) if kind in AutoresetMode.__members__ else None
    keys = {"her_goals": 3, "n_step": n_step, "gamma": GAMMA, "replay_ingress_slot_rows": 7}
    keys |= {"mode": "serial", "learning_starts": 200, "num_envs": 3}
    folder = tmp_path_factory.mktemp("run")
    if task:
        # A factory of vectors is probed in another process, which would take most of the time.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("slipring.ipc.one_off.call", lambda function: function())
            summary = launch(config(folder, *task, **keys))
    else:
        summary = launch(config(folder, kind, {"ends": ends}, **keys))
    rows = load_replay(folder)
    relabelled = rows.extras["relabelled"]
    assert_steps_add_up(summary)
    assert (summary["rows_lost"], summary["rows_relabelled"]) == (0, relabelled.sum())
    assert 3 * (200 - 3 * LIMIT) <= relabelled.sum() <= 3 * summary["rows_ingested"]
    for row in map(rows.__getitem__, relabelled.nonzero()[:, 0].tolist()):
        episode, t, goal = (int(row.state[name]) for name in ("episode", "t", "desired_goal"))
        reward, span, done, truncated = expected(episode, t, goal, n_step, ends)
        assert (row.reward, row.time_diff) == (pytest.approx(reward), span)
        assert (row.done, row.truncated) == (done, truncated)
        assert (row.next_state["t"], row.next_state["desired_goal"]) == (t + span, goal)
        assert goal in path_of(episode)[t + 1 :]


def test_that_a_goal_ends_an_episode_is_learned_from_real_ones(run_dir, monkeypatch):
    monkeypatch.delattr("slipring.envs.small_tasks.BitFlip.compute_terminated")
    monkeypatch.setattr("slipring.envs.small_tasks.BitFlip.__getattr__", _matches, raising=False)
    launch(config(run_dir, "slipring", her_goals=2, mode="serial") | {"env": BITS})
    rows = load_replay(run_dir)[300:]
    assert rows.extras["relabelled"].any() and rows.done.equal(rows.reward == 0)


BITS = {"factory": "slipring.envs.small_tasks:BitFlip", "kwargs": {"bits": 3}}


def _matches(self, name):
    if name != "compute_terminated":
        raise AttributeError(name)
    return lambda achieved, desired, info: (achieved == desired).all(-1)


def test_hindsight_solves_a_sparse_task_that_fails_without_it(tmp_path):
    keys = ["env.kwargs.bits=14", "training.total_steps=8000", "algo.epsilon_steps=2000"]
    keys += ["algo.hidden_sizes=64", "algo.batch_size=128", "algo.learning_rate=3e-3"]
    keys += ["training.mode=serial", "training.compile=false", "training.device=cpu"]
    rates = []
    for goals in (4, 0):
        folder = tmp_path / str(goals)
        launch("bit-flip", [*keys, f"algo.her_goals={goals}", f"training.run_dir={folder}"])
        rates.append(evaluate(folder, 32)["success_rate"])
    assert rates[0] > 0.8 and rates[1] < 0.2


@pytest.mark.parametrize(
    ("env", "keys", "cause"),
    [
        ({"id": "CartPole-v1"}, {}, "needs a Dict observation with achieved_goal"),
        (BITS, {"memory": "gru", "sequence_length": 4}, "cannot be relabelled"),
        (BITS, {"target": "sarsa"}, "cannot be relabelled"),
        (BITS, {"actor_obs_groups": "achieved_goal"}, "desired_goal among"),
        (BITS | {"wrappers": ["gymnasium.wrappers:NormalizeReward"]}, {}, "NormalizeReward"),
        (BITS, {"name": "ppo"}, "is for sac, flashsac, td3 and dqn"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(run_dir, env, keys, cause):
    with pytest.raises(ConfigError, match=f"algo.her_goals: .*{cause}"):
        make_plan(load_config(config(run_dir, "tasks", her_goals=4, **keys) | {"env": env}))
