"""Scoring a stored run, and filming it."""

import contextlib
import dataclasses
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from slipring.configs import Config, ConfigError, TrainingConfig, rules
from slipring.configs.curriculum import dotted_entries
from slipring.configs.loader import Overrides, blame, load_config
from slipring.configs.schema import ObservationConfig
from slipring.configs.tree import as_tree, dotted_values
from slipring.envs.backends import find_maker, takes_keyword
from slipring.envs.groups.checked import CheckedGroup
from slipring.envs.probe import spaces_of
from slipring.envs.scoring import Score, envs_for, play
from slipring.envs.seeds import GlobalGenerators, Seeds
from slipring.envs.source import EnvSource, blaming
from slipring.envs.spaces import observation_layout, read_actions
from slipring.storage.loading import open_policy
from slipring.storage.stored_env import trained_source


def evaluate(
    run_dir: str | os.PathLike[str],
    episodes: int | None = None,
    overrides: Overrides = (),
    *,
    checkpoint: str = "latest",
    seed: int | None = None,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score a run's policy over deterministic episodes, by default the evaluator's.

    `overrides` may change `env` and `training.eval_*`. `video` is a file for the first episode.
    """
    if episodes is not None:
        episodes = rules.count()("episodes", episodes)
    chosen, policy = open_policy(run_dir, checkpoint)
    source = trained_source(Path(run_dir).expanduser(), chosen).for_evaluation()
    with blame(run_dir, overrides):
        source, training = _overridden(source, chosen.config, overrides)
    episodes, score = episodes or training.eval_episodes, Score()
    seeds = Seeds.for_evaluation(training.seed if seed is None else seed)
    with contextlib.ExitStack() as stack:
        stack.callback(GlobalGenerators().restore)
        with blaming(source.config):
            if video and takes_keyword(source.config, source.maker, "render_mode"):
                kwargs = source.config.kwargs | {"render_mode": "rgb_array"}
                config = dataclasses.replace(source.config, kwargs=kwargs)
                source = dataclasses.replace(source, config=config)
            source.import_modules()
            seeds.seed_globals()
            count = envs_for(episodes, chosen.manifest["envs_per_process"])
            check = partial(_check, source, chosen.config.algo)
            env = source.build(count, warn=_refuse, all_final_info=True, inspect_env=check)
        stack.callback(env.close)
        film = stack.enter_context(contextlib.closing(_Film(env, Path(video)))) if video else None
        keys = {
            "episodes": episodes,
            "max_steps": training.eval_max_steps,
            "seed": seeds.for_env(0),
        }
        for playing in play(env, policy, score, seed_globals=seeds.seed_globals, **keys):
            if film and playing[0] and not score.returns:
                film.add_frame()
    return {
        "checkpoint": str(chosen.folder),
        "env_steps": chosen.progress.steps,
        "mean_return": score.mean_return,
        "std_return": statistics.pstdev(score.returns),
        "mean_length": statistics.fmean(score.lengths),
        "success_rate": score.success_rate,
        "final_info": score.final_info,
        "episodes_dropped": score.dropped,
        "returns": score.returns,
        "lengths": score.lengths,
    }


def _overridden(
    source: EnvSource, trained: Config, overrides: Overrides
) -> tuple[EnvSource, TrainingConfig]:
    if not overrides:
        return source, trained.training
    before = dotted_values(as_tree(dataclasses.replace(trained, env=source.config)))
    config, maker = load_config({}, overrides, before), source.maker
    for key, value in dotted_values(as_tree(config)).items():
        if not key.startswith(("env.", "training.eval_")) and value != before.get(key):
            raise ConfigError(key, "an evaluation can change only env keys and training.eval_ keys")
    # A keyword or constant that is given here is not the curriculum's to set.
    own, env = load_config({}, overrides, {"env.id": "any"}).env, config.env
    given = {*own.kwargs, *dict(dotted_entries("", own.components))}
    env = dataclasses.replace(
        env, curriculum={name: v for name, v in env.curriculum.items() if name not in given}
    )
    if any(
        getattr(env, key) != getattr(source.config, key) for key in ("id", "factory", "backend")
    ):
        with blaming(env):
            maker = find_maker(env)
    return dataclasses.replace(source, config=env, maker=maker).for_evaluation(), config.training


def _refuse(cause: str) -> None:
    raise ConfigError("env.curriculum", cause)


def _check(source: EnvSource, algo: ObservationConfig, env: Any) -> None:
    observed, acted = spaces_of(env)
    layout = observation_layout(observed, algo, "env")
    same = dataclasses.replace(layout, action_info=source.layout.action_info).can_be_read_as(
        source.layout
    )
    if not same or read_actions(acted, "env") != source.actions:
        raise ConfigError("env", "its spaces have changed since the run")


class _Film:
    def __init__(self, env: CheckedGroup, out: Path) -> None:
        self._env, self._out = env, out
        self._writer: Any = None

    def add_frame(self) -> None:
        import imageio.v2 as imageio

        try:
            frame = self._env.render()
        except Exception as error:
            hint = "With no display, MuJoCo needs MUJOCO_GL=egl or osmesa."
            raise ConfigError("env", f"its render() failed: {error!r}. {hint}") from error
        if frame is None:
            raise ConfigError("env", "its render() gives no picture, so there can be no video")
        if self._writer is None:
            pace: dict[str, Any] = {"fps": self._env.frame_rate, "macro_block_size": 2}
            if self._out.suffix.lower() == ".gif":
                pace = {"duration": 1000 / self._env.frame_rate, "loop": 0}
            self._writer = imageio.get_writer(self._out, **pace)
        self._writer.append_data(frame)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
