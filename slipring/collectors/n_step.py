"""n-step windows: steps in, packed rows out."""

from collections.abc import Callable, Iterator

from slipring.data.arrays import Array, Arrays
from slipring.data.fields import Source
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step
from slipring.inference.client import Decision


class NStepWindows:
    """The `RowBuilder` of n-step transitions.

    Every transition opens a window, which closes after `n_step` steps or with its episode. It
    leaves `n_step - 1` steps after it opened even if it closed sooner, or one step later if it
    needs the next action. So each step gives at most one row for each environment, in order.
    """

    def __init__(
        self,
        schema: RowSchema,
        num_envs: int,
        n_step: int,
        gamma: float,
        arrays: Arrays,
        uniform: Callable[[tuple[int, ...]], Array],
        serials: Array = None,
    ) -> None:
        """`serials` are those of each environment's first step, and become this object's."""
        self._arrays, self._n_step, self._gamma, self._uniform = arrays, n_step, gamma, uniform
        self._length = length = n_step + bool(schema.fields_from(Source.NEXT_ACTION))
        self._rows = arrays.zeros((length, num_envs, schema.nbytes), "uint8")
        views = schema.views(self._rows)

        def views_of(source: Source) -> list[Array]:
            return [views[field.name] for field in schema.fields_from(source)]

        self._states, self._next_states = views_of(Source.STATE), views_of(Source.NEXT_STATE)
        self._actions, self._next_actions = views_of(Source.ACTION), views_of(Source.NEXT_ACTION)
        self._terminated, self._truncated = views_of(Source.TERMINATED), views_of(Source.TRUNCATED)
        self._carries, self._lengths = views_of(Source.CARRY), views_of(Source.SPAN)
        self._serials, self._serial = views_of(Source.SERIAL), serials
        self._versions = views_of(Source.VERSION)
        self._served = [(f.name, views[f.name]) for f in schema.fields_from(Source.SERVED)]
        self._drawn = [(f.value, views[f.name]) for f in schema.fields_from(Source.BERNOULLI)]
        self._sums = [
            (field.key, arrays.zeros((length, num_envs), "float64"), views[field.name])
            for field in schema.fields_from(Source.WINDOW_SUM)
        ]
        self._running = [
            (field.key, arrays.zeros(num_envs, "float64"), views[field.name])
            for field in schema.fields_from(Source.RUNNING_SUM)
        ]
        for field in schema.fields_from(Source.CONSTANT):
            views[field.name][:] = field.value
        # Windows that still take rewards, that will give a row, and that await the next action.
        self._open, self._held, self._awaiting = arrays.zeros((3, length, num_envs), "bool")
        # Whether every window of a step is held, which spares a device the counting.
        self._whole = [False] * length
        # What a reward counts for in each window now.
        self._discounts = arrays.zeros((length, num_envs), "float64")
        self._spans = arrays.zeros((length, num_envs), "int32")
        self._newest = -1
        # Which environments the latest rows came from.
        self.owners: Array = self._held[0]

    def push(self, state: Array, decision: Decision, step: Step) -> Array:
        newest = self._newest = (self._newest + 1) % self._length
        if self._next_actions:
            for view in self._next_actions:
                self._arrays.put_where(view, self._awaiting[..., None], decision.action)
                view[newest] = 0
            self._awaiting[:] = False
        if step.missing_final_obs is not None:
            # Earlier windows end at the last observation that is known.
            self._close(self._open & step.missing_final_obs, state, False, True)
        self._held[newest] = self._whole[newest] = True
        for unusable in (step.resetting, step.missing_final_obs):
            if unusable is not None:
                self._held[newest] &= ~unusable
                self._whole[newest] = False
        self._open[newest] = self._held[newest]
        self._begin(newest, state, decision)
        if self._serials:
            for view in self._serials:
                view[newest] = self._serial
            self._serial += 1 + step.beginning

        for key, running, view in self._running:
            self._arrays.put_where(
                running, self._held[newest], self._gamma * running + step.signal(key)
            )
            view[newest] = running
            running *= ~step.terminated

        self._discounts *= self._open
        for key, sums, _ in self._sums:
            sums[newest] = 0
            sums += self._discounts * step.signal(key)
        self._discounts *= self._gamma
        self._spans += self._open

        full, ended = (newest + 1 - self._n_step) % self._length, step.terminated | step.truncated
        closing = self._open & ended
        closing[full] = self._open[full]
        if self._next_actions:
            self._awaiting[full] = closing[full] & ~ended
        self._close(closing, step.outcome, step.terminated, step.truncated & ~step.terminated)
        return self._emit((newest + 1) % self._length)

    def drain(self, observation: Array) -> list[Array]:
        return list(self.drain_in_turn(observation))

    def drain_in_turn(self, observation: Array) -> Iterator[Array]:
        """`drain`, with `owners` set for each part as it comes."""
        # With no action to follow, a row can only bootstrap as a truncated one does.
        for view in self._truncated:
            self._arrays.put_where(view, self._awaiting, True)
        self._close(self._arrays.copy(self._open), observation, False, bool(self._next_actions))
        for age in range(self._length):
            yield self._emit((self._newest + 1 + age) % self._length)

    def take_relabelled(self) -> int:
        return 0

    def take_skipped(self) -> int:
        return 0

    def _begin(self, index: int, state: Array, decision: Decision) -> None:
        self._discounts[index], self._spans[index] = 1, 0
        for view in self._states:
            view[index] = state
        for view in self._actions:
            view[index] = decision.action
        for view in self._versions:
            view[index] = decision.version
        for view in self._carries:
            view[index] = decision.carry
        for name, view in self._served:
            view[index] = decision.extras[name]

    def _close(self, which: Array, next_state: Array, terminated: Array, truncated: Array) -> None:
        put_where = self._arrays.put_where
        for view in self._next_states:
            put_where(view, which[..., None], next_state)
        for view in self._terminated:
            put_where(view, which, terminated)
        for view in self._truncated:
            put_where(view, which, truncated)
        self._open &= ~which

    def _emit(self, index: int) -> Array:
        for _, sums, view in self._sums:
            view[index] = sums[index]
        for view in self._lengths:
            view[index] = self._spans[index]
        for probability, view in self._drawn:
            view[index] = self._uniform(view.shape[1:]) < probability
        self.owners = self._arrays.copy(self._held[index])
        rows = self._rows[index] if self._whole[index] else self._rows[index][self.owners]
        self._held[index] = self._whole[index] = False
        return rows
