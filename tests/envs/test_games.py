"""Scores are the game's, and success is an episode's, in training and evaluation."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from slipring import launch, load_replay
from slipring.configs import AlgoConfig, EnvConfig
from slipring.envs.probe import probe
from slipring.tools.evaluate_run import evaluate
from tests.runs import config


class Arcade(gymnasium.Env):
    """Three lives of five steps, at 10 points a step."""

    observation_space, action_space = spaces.Box(0, 15, (1,), np.float32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {"lives": 3}

    def step(self, action):
        self.steps += 1
        lives = 3 - self.steps // 5
        return np.float32([self.steps]), 10.0, lives == 0, False, {"lives": lives}


class OneLife(gymnasium.Wrapper):
    lives, game_over = 0, True

    def reset(self, **keys):
        if self.game_over:
            self.last = self.env.reset(**keys)
        self.lives = self.last[1]["lives"]
        return self.last

    def step(self, action):
        observation, reward, self.game_over, truncated, info = self.env.step(action)
        self.last = observation, {"lives": info["lives"]}
        return observation, reward, info["lives"] < self.lives, truncated, info


def atari():
    return wrappers.ClipReward(OneLife(wrappers.RecordEpisodeStatistics(Arcade())), -1, 1)


def ataris(num_envs, mode):
    return SyncVectorEnv([atari] * num_envs, autoreset_mode=AutoresetMode[mode])


def normalized():
    return wrappers.NormalizeReward(Arcade())


def clipped_vector(num_envs):
    recorded = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Arcade] * num_envs))
    return wrappers.vector.ClipReward(recorded, -1, 1)


@pytest.mark.parametrize(
    "task",
    [
        (atari,),
        (ataris, {"mode": "NEXT_STEP"}),
        (ataris, {"mode": "SAME_STEP"}),
        (normalized,),
        (clipped_vector,),
    ],
    ids=["single", "next step", "same step", "normalised rewards", "vector wrappers"],
)
def test_the_return_is_the_games_and_the_rows_are_the_wrappers(run_dir, task):
    summary = launch(config(run_dir, *task, mode="serial", eval_interval=100, eval_episodes=6))
    assert (summary["mean_return"], summary["eval_return"]) == (150, 150)
    assert evaluate(run_dir, episodes=9)["returns"] == [150] * 9
    assert load_replay(run_dir).reward.median() <= 1


@pytest.mark.filterwarnings("ignore")
def test_envpools_score_does_not_depend_on_clipping_or_lives():
    def first_game(**kwargs):
        env = EnvConfig(id="SpaceInvaders-v5", backend="envpool", kwargs=kwargs)
        group, totals = probe(env, AlgoConfig()).build(1), np.zeros(3)
        group.reset(0)
        while True:
            step = group.step(np.array([1]))
            totals += [step.score[0], step.reward[0], step.terminated[0]]
            if step.over[0]:
                return totals.tolist()

    score, reward, ends = first_game()
    clipped = first_game(reward_clip=True)
    lived = first_game(reward_clip=True, episodic_life=True)
    assert score == reward == clipped[0] >= 5 * clipped[1] > 0
    assert (ends, lived[2]) == (1, 3) and lived[0] >= 5 * lived[1] > 0


class Attempts(gymnasium.Env):
    """Says in every step whether it has succeeded. One environment in four does, at the end."""

    observation_space, action_space = Arcade.observation_space, Arcade.action_space

    def reset(self, *, seed=None, options=None):
        self.lucky, self.steps = self.lucky if seed is None else seed % 4 == 0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == (3 if self.lucky else 8)
        return np.float32([0]), 0.0, over, False, {"is_success": over and self.lucky}


def attempts(num_envs, mode):
    return SyncVectorEnv([Attempts] * num_envs, autoreset_mode=AutoresetMode[mode])


@pytest.mark.parametrize(
    "task",
    [(Attempts,), (attempts, {"mode": "NEXT_STEP"}), (attempts, {"mode": "SAME_STEP"})],
    ids=["single", "next step", "same step"],
)
def test_the_success_rate_is_over_episodes(run_dir, task):
    summary = launch(config(run_dir, *task, mode="serial", eval_interval=100, eval_episodes=8))
    assert [summary["success_rate"], summary["eval_success_rate"]] == pytest.approx([0.25] * 2)
    assert evaluate(run_dir, episodes=12)["success_rate"] == 0.25
