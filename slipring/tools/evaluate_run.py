"""Scoring a stored run, and filming it."""

import contextlib
import dataclasses
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from slipring.configs import ConfigError
from slipring.configs.schema import ObservationConfig
from slipring.envs.backends import takes_keyword
from slipring.envs.groups.checked import CheckedGroup
from slipring.envs.scoring import Score, envs_for, play
from slipring.envs.seeds import Seeds
from slipring.envs.source import EnvSource, blaming, spaces_of
from slipring.envs.spaces import observation_layout, read_actions
from slipring.storage.loading import open_policy
from slipring.storage.stored_env import trained_source


def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: str = "latest",
    episodes: int | None = None,
    seed: int | None = None,
    video: Path | None = None,
) -> dict[str, Any]:
    """Play deterministic episodes, and film the first. By default they are the evaluator's."""
    chosen, policy = open_policy(run_dir, checkpoint)
    training, score = chosen.config.training, Score()
    episodes = episodes or training.eval_episodes
    seeds = Seeds.for_evaluation(training.seed if seed is None else seed)
    source = trained_source(Path(run_dir).expanduser(), chosen)
    with contextlib.ExitStack() as stack:
        with blaming(source.config):
            if video and takes_keyword(source.config, source.maker, "render_mode"):
                kwargs = source.config.kwargs | {"render_mode": "rgb_array"}
                config = dataclasses.replace(source.config, kwargs=kwargs)
                source = dataclasses.replace(source, config=config)
            source.import_modules()
            seeds.seed_globals()
            count = envs_for(episodes, chosen.manifest["envs_per_process"])
            env = source.build(count, inspect_env=partial(_check, source, chosen.config.algo))
        stack.callback(env.close)
        film = stack.enter_context(contextlib.closing(_Film(env, video))) if video else None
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
        "episodes_dropped": score.dropped,
        "returns": score.returns,
        "lengths": score.lengths,
    }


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
