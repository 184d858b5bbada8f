"""The environments that share an inference slot, and the path from their steps to rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slipring.collectors.bad_steps import BadStepLog
from slipring.collectors.episodes import EpisodeStats
from slipring.collectors.n_step import NStepWindows
from slipring.collectors.whole_episodes import WholeEpisodes
from slipring.data.arrays import Array, Arrays
from slipring.data.requests import RequestSchema
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step
from slipring.envs.seeds import Seeds
from slipring.envs.source import EnvSource
from slipring.inference.client import InferenceClient
from slipring.ipc.channels import Channels
from slipring.ipc.deferred import DeferredActions
from slipring.ipc.inference_ring import RequestWriter


@dataclass(frozen=True, kw_only=True)
class CollectorPlan:
    index: int
    name: str
    # The number, over the whole run, of this machine's first environment.
    first_env: int
    source: EnvSource
    # Where its observations, actions and rows are worked on.
    device: str
    schema: RowSchema
    requests: RequestSchema
    n_step: int
    gamma: float
    head_probability: float
    metrics_interval: int
    # Whether the learner must get the same slots whatever the timing.
    reproducible: bool
    seeds: Seeds
    # Where its first bad step is saved.
    evidence: Path | None


class SlotGroup:
    def __init__(
        self,
        plan: CollectorPlan,
        channels: Channels,
        slot: int,
        arrays: Arrays,
        pending: DeferredActions,
        warn: Callable[[str], None],
        bad_steps: BadStepLog,
    ) -> None:
        rows, schema = channels.inference.rows[slot], plan.schema
        first, self.size = plan.first_env + rows.start, rows.stop - rows.start
        self._seed, self._arrays = plan.seeds.for_env(first), arrays
        self._pending, self._inputs = pending, dict[str, Array]()
        self.env = plan.source.build(
            self.size,
            arrays,
            cost="cost" in schema.fields,
            first_env=first,
            warn=warn,
            on_bad_step=lambda bad: bad_steps.add(bad, **self._inputs),
        )
        self._observations = arrays.zeros((self.size, schema.layout.nbytes), "uint8")
        self._to_env = plan.source.actions.mapping(arrays)
        self.client = InferenceClient(
            RequestWriter(channels.inference, slot, channels.server_bell, pending),
            plan.requests,
            plan.source.actions,
            self._observations,
            arrays,
            plan.seeds.for_actions(first),
        )
        uniform = arrays.sampler("uniform", plan.seeds.for_masks(first))

        def draw_heads(shape: tuple[int, ...]) -> Array:
            return uniform(shape) < plan.head_probability

        heads = draw_heads if "bootstrap_mask" in schema.fields else None
        self._windows = NStepWindows(schema, self.size, plan.n_step, plan.gamma, arrays, heads)
        self.returns = None
        if "cum_reward" in schema.fields:
            self.returns = WholeEpisodes(schema, self.size, plan.gamma, arrays)
        self.episodes = EpisodeStats(self.size, plan.seeds.num_envs, arrays)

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
        self.client.begin_episodes(step.terminated | step.truncated)

    def record(self, state: Array, action: Array, step: Step) -> Array:
        """The rows that this step completes. They last until the next one."""
        self.episodes.add(step)
        rows = self._windows.push(state, action, step)
        if self.returns is None:
            return rows
        self.returns.observe(step)
        return self.returns.pass_on(rows, self._windows.owners)

    def drain(self) -> list[Array]:
        held = self._windows.drain(self._observations)
        return [self.returns.pass_on(*pair) if self.returns else pair[0] for pair in held]


def _check_actions(total: Array) -> None:
    if not math.isfinite(total):
        raise ValueError("the policy's action is not finite")
