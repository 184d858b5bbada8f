"""Scores published weights now and then, and keeps the best."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipring.data.progress import Progress
from slipring.envs.scoring import Score, play
from slipring.envs.seeds import Seeds
from slipring.envs.source import EnvSource
from slipring.inference.acting import BoardWeights, PolicyPlan
from slipring.ipc.channels import Channels, Phase
from slipring.ipc.control import Report
from slipring.ipc.pacing import Pacing
from slipring.policies.policy import Policy
from slipring.storage import checkpoints


@dataclass(frozen=True, kw_only=True)
class EvaluatorPlan:
    policy: PolicyPlan
    source: EnvSource
    pacing: Pacing
    interval: int
    episodes: int
    envs: int
    max_steps: int
    seed: int
    run_dir: Path
    stored: dict[str, Any]


class Evaluator:
    """Training never waits for it: when it falls behind, it goes on with the newest weights.

    Every evaluation plays the same seeds, which training does not use.
    """

    state, waiting_on, doing = "first step", "weights", "evaluate"

    def __init__(self, plan: EvaluatorPlan, channels: Channels, report: Report) -> None:
        self._plan, self._report, self._phase = plan, report, channels.phase.array()
        self._seeds = Seeds.for_evaluation(plan.seed)
        plan.source.import_modules()
        self._seeds.seed_globals()
        self._env = plan.source.build(plan.envs)
        self._weights = BoardWeights(plan.policy, channels.weights, "cpu")
        source = plan.source
        self._policy = Policy(plan.policy.act, self._weights.tensors, source.layout, source.actions)
        kept = checkpoints.readable(plan.run_dir, kind=checkpoints.BEST)
        self._best = next((c.progress.mean_return for c in kept), None)
        self._playing: Iterator[Any] | None = None
        self._scored: int | None = None
        self._next_at, self._steps = plan.interval, 0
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
        plan, last = self._plan, int(self._phase[0]) == Phase.FINISH
        self._weights.refresh()
        version = self._weights.version
        if version in (None, self._scored) or not (last or self._env_steps() >= self._next_at):
            self.finished = last
            return False
        self._scored, self._score = version, Score()
        self._next_at = (self._env_steps() // plan.interval + 1) * plan.interval
        self._playing = play(
            self._env,
            self._policy.on_packed,
            self._score,
            episodes=plan.episodes,
            max_steps=plan.max_steps,
            seed=self._seeds.for_env(0),
            seed_globals=self._seeds.seed_globals,
        )
        return True

    def _env_steps(self) -> int:
        return self._plan.pacing.steps_behind(self._weights.version or 0)

    def _conclude(self) -> None:
        plan, score, mean = self._plan, self._score, self._score.mean_return
        figures = {"eval_return": mean, "eval_length": statistics.fmean(score.lengths)}
        if score.success_rate is not None:
            figures["eval_success_rate"] = score.success_rate
        self._report("evaluation", figures=figures | {"eval_env_steps": self._env_steps()})
        if self._best is None or mean > self._best:
            root = plan.run_dir / "checkpoints" / checkpoints.BEST
            folder = root / checkpoints.next_name(root)
            progress = Progress(
                steps=self._env_steps(),
                updates=self._scored or 0,
                mean_return=mean,
                success_rate=score.success_rate,
                complete=True,
            )
            state = {name: tensor.clone() for name, tensor in self._weights.tensors.items()}
            checkpoints.commit(folder, plan.stored, progress, state)
            checkpoints.keep_only(root, [folder])
            self._best = mean

    def stats(self) -> dict[str, Any]:
        steps, self._steps = self._steps * self._plan.envs, 0
        return {"best_return": self._best, "counts": {"steps": steps}}

    def close(self) -> None:
        self._env.close()
