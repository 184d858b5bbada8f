"""Scoring a stored run, and filming it."""

import contextlib
import dataclasses
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from slipring.collectors.seeds import Seeds
from slipring.configs import ConfigError, EnvConfig
from slipring.envs.scoring import Score, envs_for, play
from slipring.envs.source import EnvSource, probe
from slipring.ipc import one_off
from slipring.policies.policy import Policy
from slipring.runtime import checkpoints
from slipring.runtime.loading import open_policy


def evaluate(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: str = "latest",
    episodes: int | None = None,
    seed: int | None = None,
    video: Path | None = None,
) -> dict[str, Any]:
    """Play deterministic episodes. By default they are those that the run's evaluator plays."""
    chosen, policy = open_policy(run_dir, checkpoint)
    training, score = chosen.config.training, Score()
    episodes = episodes or training.eval_episodes
    seeds = Seeds.for_evaluation(training.seed if seed is None else seed)
    seeds.seed_globals(0)
    keys = {"max_steps": training.eval_max_steps, "seed": seeds.for_env(0)}
    source = _source(chosen, chosen.config.env)
    if video and source.one_per_process:
        try:
            one_off.call(partial(_film, chosen, policy, video, keys))
        except one_off.ProcessError as error:
            raise ConfigError("env", f"it could not be filmed: {error}") from None
    with contextlib.closing(source.build(envs_for(episodes))) as env:
        for _ in play(env, policy.on_packed, score, episodes=episodes, **keys):
            pass
    if video and not source.one_per_process:
        _film(chosen, policy, video, keys)
    return {
        "checkpoint": str(chosen.folder),
        "env_steps": chosen.progress.steps,
        "mean_return": statistics.fmean(score.returns),
        "std_return": statistics.pstdev(score.returns),
        "mean_length": statistics.fmean(score.lengths),
        **dataclasses.asdict(score),
    }


def _source(checkpoint: checkpoints.Checkpoint, config: EnvConfig) -> EnvSource:
    source = probe(config, checkpoint.config.algo)
    if (source.layout, source.actions) != (checkpoint.schema.layout, checkpoint.actions):
        raise ConfigError("env", "its spaces have changed since the run")
    return source


def _film(
    checkpoint: checkpoints.Checkpoint, policy: Policy, out: Path, keys: dict[str, int]
) -> None:
    """One episode. A batched backend draws nothing, so Gymnasium's own task stands in."""
    import imageio.v2 as imageio

    config = checkpoint.config.env
    if config.id:
        config = dataclasses.replace(config, backend="gymnasium", components={})
    if not checkpoint.manifest["components"] or config.id:
        config = dataclasses.replace(config, kwargs=config.kwargs | {"render_mode": "rgb_array"})
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(contextlib.closing(_source(checkpoint, config).build(1)))
        writer = None
        for _ in play(env, policy.on_packed, Score(), episodes=1, **keys):
            try:
                frame = env.render()
            except Exception as error:
                hint = "With no display, MuJoCo needs MUJOCO_GL=egl or osmesa."
                raise ConfigError("env", f"its render() failed: {error!r}. {hint}") from error
            if frame is None:
                raise ConfigError("env", "its render() gives no picture, so there can be no video")
            if writer is None:
                pace: dict[str, Any] = (
                    {"duration": 1000 / env.frame_rate, "loop": 0}
                    if out.suffix == ".gif"
                    else {"fps": env.frame_rate, "macro_block_size": 2}
                )
                writer = stack.enter_context(imageio.get_writer(out, **pace))
            writer.append_data(frame)
