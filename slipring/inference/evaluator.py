"""Scores published weights now and then, and keeps the best."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from slipring.data.progress import Progress
from slipring.envs.scoring import Score, play
from slipring.envs.seeds import Seeds
from slipring.envs.source import EnvSource
from slipring.inference.acting import BoardWeights
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.pacing import Pacing
from slipring.ipc.records import Evaluation, Report, warner
from slipring.policies.policy import Policy
from slipring.policies.spec import PolicySpec
from slipring.storage import checkpoints, ranking


@dataclass(frozen=True, kw_only=True)
class EvaluatorSpec:
    """What a run's evaluator needs."""

    policy: PolicySpec
    source: EnvSource
    pacing: Pacing
    best_by: str
    interval: int
    episodes: int
    envs: int
    max_steps: int
    seed: int
    stored: dict[str, Any]


class Evaluator:
    """The worker that scores published weights, and saves the best.

    Training never waits for it: when it falls behind, it goes on with the newest weights. Every
    evaluation plays the same seeds, which training does not use.
    """

    state, waiting_on, doing = "first step", "weights", "evaluate"

    def __init__(
        self, spec: EvaluatorSpec, life: Assignment, channels: Channels, report: Report
    ) -> None:
        assert life.run_dir is not None
        self._best_folder = life.run_dir / "checkpoints" / checkpoints.BEST
        self._spec, self._report, self._phase = spec, report, channels.phase.array()
        self._warn = cache(warner(report))
        self._seeds = Seeds.for_evaluation(spec.seed)
        spec.source.import_modules()
        self._seeds.seed_globals()
        self._env = spec.source.build(spec.envs, warn=self._warn, all_final_info=True)
        self._weights = BoardWeights(spec.policy, channels.weights, "cpu")
        self._policy = Policy(spec.policy, self._weights.tensors)
        kept = checkpoints.readable(life.run_dir, kind=checkpoints.BEST)
        self._best = next((c.progress for c in kept), None)
        self._playing: Iterator[Any] | None = None
        self._scored: int | None = None
        self._next_at, self._steps = spec.interval, 0
        self.finished = False

    def step(self) -> bool:
        if self._playing is None:
            return self._begin()
        if next(self._playing, None) is None:
            self._playing, self.state = None, "running"
            self._conclude()
        self._steps += 1
        return True

    def _begin(self) -> bool:
        spec, last = self._spec, int(self._phase[0]) == Phase.FINISH
        self._weights.refresh()
        version = self._weights.version
        if version in (None, self._scored) or not (last or self._env_steps() >= self._next_at):
            self.finished = last
            return False
        self._scored, self._score = version, Score()
        self._next_at = (self._env_steps() // spec.interval + 1) * spec.interval
        self._playing = play(
            self._env,
            self._policy,
            self._score,
            episodes=spec.episodes,
            max_steps=spec.max_steps,
            seed=self._seeds.for_env(0),
            seed_globals=self._seeds.seed_globals,
        )
        return True

    def _env_steps(self) -> int:
        return self._spec.pacing.steps_behind(self._weights.version or 0)

    def _conclude(self) -> None:
        spec, score = self._spec, self._score
        means: dict[str, Any] = {
            "mean_return": score.mean_return,
            "mean_length": statistics.fmean(score.lengths),
            "success_rate": score.success_rate,
            "final_info": score.final_info,
        }
        self._report(Evaluation(env_steps=self._env_steps(), **means))
        found = Progress(steps=self._env_steps(), updates=self._scored or 0, complete=True, **means)
        if ranking.metric_value(found, spec.best_by) is None:
            self._warn(
                f"training.best_by names {spec.best_by!r}, which an evaluation's episodes did not "
                f"report, so it is ranked by its return. They gave: {', '.join(score.final_info)}"
            )
        if not self._best or ranking.rank(found, spec.best_by) > ranking.rank(
            self._best, spec.best_by
        ):
            folder = self._best_folder / checkpoints.next_name(self._best_folder)
            state = {name: tensor.clone() for name, tensor in self._weights.tensors.items()}
            checkpoints.commit(folder, spec.stored, found, state)
            checkpoints.keep_only(self._best_folder, [folder])
            self._best = found

    def stats(self) -> dict[str, Any]:
        steps, self._steps = self._steps * self._spec.envs, 0
        return {"best_return": self._best and self._best.mean_return, "counts": {"steps": steps}}

    def close(self) -> None:
        self._env.close()
