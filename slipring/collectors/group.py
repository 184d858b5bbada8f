"""The environments that share an inference slot, and the path from their steps to rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from slipring.collectors.bad_steps import BadStepLog
from slipring.collectors.episodes import EpisodeStats
from slipring.collectors.row_builder import make_row_builder
from slipring.data.arrays import Array, Arrays
from slipring.data.requests import AnswerSchema, RequestSchema
from slipring.data.schema import RowSchema
from slipring.envs.goals import GoalRules
from slipring.envs.groups.info_means import Sums
from slipring.envs.groups.protocol import Step
from slipring.envs.seeds import Seeds
from slipring.envs.source import EnvSource
from slipring.inference.client import Decision, InferenceClient
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.inference_ring import RequestWriter


@dataclass(frozen=True, kw_only=True)
class CollectorSpec:
    """What every collector of a run needs. It holds nothing that imports torch."""

    source: EnvSource
    # Where observations, actions and rows are worked on.
    device: str
    schema: RowSchema
    requests: RequestSchema
    answers: AnswerSchema
    n_step: int
    gamma: float
    her_goals: int
    metrics_interval: int
    # Whether the learner must get the same slots whatever the timing.
    reproducible: bool
    seed: int
    # Over the whole run.
    num_envs: int


class SlotGroup:
    """The environments of one inference slot, with their client, row builder and statistics."""

    def __init__(
        self,
        spec: CollectorSpec,
        slot: RequestWriter,
        first_env: int,
        seeds: Seeds,
        arrays: Arrays,
        pending: DeferredActions,
        warn: Callable[[str], None],
        bad_steps: BadStepLog,
        parameters: Mapping[str, Any],
    ) -> None:
        """`first_env` is the number, over the whole run, of its first environment."""
        schema, actions, self.size = spec.schema, spec.source.actions, len(slot.request)
        self._seed, self._arrays = seeds.for_env(first_env), arrays
        self._pending, self._inputs = pending, dict[str, Array]()
        self.env = spec.source.build(
            self.size,
            arrays,
            signals=schema.info_keys,
            parameters=parameters,
            first_env=first_env,
            warn=warn,
            on_bad_step=lambda bad: bad_steps.add(bad, **self._inputs),
        )
        self._observations = arrays.zeros((self.size, schema.layout.nbytes), "uint8")
        self._to_env, noise = actions.mapping(arrays), seeds.for_actions(first_env)
        self.client = InferenceClient(
            slot, spec.requests, spec.answers, actions, self._observations, arrays, noise
        )
        uniform = arrays.sampler("uniform", seeds.for_rows(first_env))
        serials = arrays.adopt(seeds.first_serials(first_env, self.size))
        tensors = spec.source.components or spec.source.config.backend == "tensor"
        goals = spec.her_goals, GoalRules(lambda: self.env.envs, tensors=tensors)
        self.builder = make_row_builder(
            schema, self.size, spec.n_step, spec.gamma, arrays, uniform, serials, *goals
        )
        self.episodes = EpisodeStats(self.size, spec.num_envs, arrays)
        self.final_info = Sums()

    def start(self) -> None:
        self._observations[:] = self.env.reset(self._seed)

    def act(self, action: Array) -> tuple[Array, Step]:
        """Step the environments. Returns the state that they were in, and the step."""
        arrays, state = self._arrays, self._arrays.copy(self._observations)
        self._inputs = {"state": state, "action": action}
        # On a device the verdict comes later, but ahead of the step's rows.
        self._pending.then(partial(_check_actions, arrays.later(action.sum())))
        return state, self.env.step(self._to_env(action))

    def accept(self, step: Step) -> None:
        """Make the step's observation the one that the next request holds."""
        self._observations[:] = step.observation
        self.client.begin_episodes(step)

    def record(self, state: Array, decision: Decision, step: Step) -> Array:
        """The rows that this step completes. They last until the next one."""
        self.episodes.add(step)
        if step.final_info:
            self.final_info.add_ends(step.final_info, step.over, self._arrays)
        return self.builder.push(state, decision, step)

    def drain(self) -> list[Array]:
        return self.builder.drain(self._observations)


def _check_actions(total: Array) -> None:
    if not math.isfinite(total):
        raise ValueError("the policy's action is not finite")
