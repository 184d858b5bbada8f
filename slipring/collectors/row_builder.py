"""The seam between an environment's steps and replay rows."""

from collections.abc import Callable
from typing import Protocol

from slipring.collectors.hindsight import Hindsight
from slipring.collectors.n_step import NStepWindows
from slipring.collectors.whole_episodes import WholeEpisodes
from slipring.data.arrays import Array, Arrays
from slipring.data.fields import Source
from slipring.data.schema import RowSchema
from slipring.envs.goals import GoalRules
from slipring.envs.groups.protocol import Step
from slipring.inference.client import Decision


class RowBuilder(Protocol):
    """A maker of packed `[rows, bytes]` from N environments' steps, each one's in order."""

    def push(self, state: Array, decision: Decision, step: Step) -> Array:
        """Take one step from packed `state`. Returns the rows now complete, until the next call."""

    def drain(self, observation: Array) -> list[Array]:
        """The rows that it still holds, when the run ends at packed `observation`."""

    def take_skipped(self) -> int:
        """How many good steps since the last call will never give a row."""

    def take_relabelled(self) -> int:
        """How many of the rows since the last call repeat a step, with another goal."""


def make_row_builder(
    schema: RowSchema,
    num_envs: int,
    n_step: int,
    gamma: float,
    arrays: Arrays,
    uniform: Callable[[tuple[int, ...]], Array],
    serials: Array,
    goals_each: int,
    rules: GoalRules,
) -> RowBuilder:
    """The builder that can fill every field of `schema`."""
    windows = NStepWindows(schema, num_envs, n_step, gamma, arrays, uniform, serials)
    if schema.fields_from(Source.EPISODE_SUM):
        return WholeEpisodes(windows, schema, num_envs, gamma, arrays)
    if goals_each:
        return Hindsight(windows, schema, num_envs, n_step, gamma, uniform, goals_each, rules)
    return windows
