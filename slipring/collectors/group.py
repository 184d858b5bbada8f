"""The environments that share an inference slot, and the path from their steps to rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slipring.collectors.episodes import Episodes
from slipring.collectors.guard import Guard
from slipring.collectors.returns import Returns
from slipring.collectors.seeds import Seeds
from slipring.collectors.windows import Windows
from slipring.data.arrays import Array, Arrays
from slipring.data.requests import RequestSchema
from slipring.data.schema import RowSchema
from slipring.envs.protocol import Step
from slipring.envs.source import EnvSource
from slipring.inference.client import InferenceClient
from slipring.ipc.channels import Channels
from slipring.ipc.inference_ring import Asker
from slipring.ipc.pending import Pending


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
    # Where a step with a non-finite value is saved.
    evidence: Path


class Group:
    def __init__(
        self,
        plan: CollectorPlan,
        channels: Channels,
        slot: int,
        arrays: Arrays,
        pending: Pending,
        warn: Callable[[str], None],
    ) -> None:
        rows, schema = channels.inference.rows[slot], plan.schema
        first, self.size = plan.first_env + rows.start, rows.stop - rows.start
        self._seed, self._arrays = plan.seeds.for_env(first), arrays
        self.env = plan.source.build(self.size, arrays, cost="cost" in schema.fields, warn=warn)
        self._observations = arrays.zeros((self.size, schema.layout.nbytes), "uint8")
        self._to_env = plan.source.actions.mapping(arrays)
        self.client = InferenceClient(
            Asker(channels.inference, slot, channels.server_bell, pending),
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
        self._windows = Windows(schema, self.size, plan.n_step, plan.gamma, arrays, heads)
        self.returns = None
        if "cum_reward" in schema.fields:
            self.returns = Returns(schema, self.size, plan.gamma, arrays)
        self.episodes = Episodes(self.size, arrays)
        self._guard = Guard(schema.layout, plan.name, first, plan.evidence, arrays, pending)

    def start(self) -> None:
        observations = self.env.reset(self._seed)
        self._guard.check({"reset": observations})
        self._observations[:] = observations

    def act(self, action: Array) -> tuple[Array, Step]:
        """Step the environments. Returns the state that they were in, and the step."""
        state = self._arrays.copy(self._observations)
        self._guard.check({"state": state}, action=action)
        return state, self.env.step(self._to_env(action))

    def accept(self, state: Array, action: Array, step: Step) -> None:
        """Check the step, and make its observation the one that the next request holds."""
        seen, others = {"state": state, "next_state": step.outcome}, {"reward": step.reward}
        if step.observation is not step.outcome:
            seen["reset"] = step.observation
        if step.cost is not None:
            others["cost"] = step.cost
        self._guard.check(seen, action=action, **others)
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
