"""n-step windows: steps in, packed rows out."""

from collections.abc import Callable

from slipring.data.arrays import HOST, Array, Arrays
from slipring.data.schema import RowSchema
from slipring.envs.groups.protocol import Step


class NStepWindows:
    """Every transition opens a window, which closes after `n_step` steps or with its episode.

    A window leaves `n_step - 1` steps after it opened even if it closed sooner, or one step later
    if it needs the next action. So each step gives at most one row for each environment, in order.
    """

    def __init__(
        self,
        schema: RowSchema,
        num_envs: int,
        n_step: int,
        gamma: float,
        arrays: Arrays = HOST,
        draw_heads: Callable[[tuple[int, ...]], Array] | None = None,
    ) -> None:
        self._arrays, self._n_step, self._gamma = arrays, n_step, gamma
        self._draw_heads = draw_heads
        self._length = length = n_step + ("next_action" in schema.fields)
        self._rows = arrays.zeros((length, num_envs, schema.nbytes), "uint8")
        self._fields = schema.views(self._rows)
        # Windows that still take rewards, that will give a row, and that await the next action.
        self._open, self._held, self._awaiting = arrays.zeros((3, length, num_envs), "bool")
        # Whether every window of a step is held, which spares a device the counting.
        self._whole = [False] * length
        # What a reward counts for in each window now, and the discounted sums.
        self._gains = arrays.zeros((length, num_envs), "float64")
        summed = [name for name in ("reward", "cost") if name in schema.fields]
        self._sums = {name: arrays.zeros((length, num_envs), "float64") for name in summed}
        self._spans = arrays.zeros((length, num_envs), "int32")
        self._newest = -1
        # Which environments the latest rows came from.
        self.owners: Array = self._held[0]
        if "weight" in self._fields:
            self._fields["weight"][:] = 1

    def push(self, state: Array, action: Array, step: Step) -> Array:
        """Take one step from packed `state`. The rows returned last until the next call."""
        fields, put_where = self._fields, self._arrays.put_where
        newest = self._newest = (self._newest + 1) % self._length
        if "next_action" in fields:
            put_where(fields["next_action"], self._awaiting[..., None], action)
            fields["next_action"][newest] = self._awaiting[:] = False
        if step.missing_final_obs is not None:
            # Earlier windows end at the last observation that is known.
            self._close(self._open & step.missing_final_obs, state, False, True)
        self._held[newest] = self._whole[newest] = True
        for unusable in (step.resetting, step.missing_final_obs):
            if unusable is not None:
                self._held[newest] &= ~unusable
                self._whole[newest] = False
        self._open[newest] = self._held[newest]
        fields["state"][newest], fields["action"][newest] = state, action
        self._gains[newest], self._spans[newest] = 1, 0

        self._gains *= self._open
        for name, sums in self._sums.items():
            sums[newest] = 0
            sums += self._gains * getattr(step, name)
        self._gains *= self._gamma
        self._spans += self._open
        full, ended = (newest + 1 - self._n_step) % self._length, step.terminated | step.truncated
        closing = self._open & ended
        closing[full] = self._open[full]
        if "next_action" in fields:
            self._awaiting[full] = closing[full] & ~ended
        self._close(closing, step.outcome, step.terminated, step.truncated & ~step.terminated)
        return self._emit((newest + 1) % self._length)

    def drain(self, observation: Array) -> list[tuple[Array, Array]]:
        """The rows still held and their owners. Open windows are cut at packed `observation`."""
        # With no action to follow, a row can only bootstrap as a truncated one does.
        cut = "next_action" in self._fields
        self._arrays.put_where(self._fields["truncated"], self._awaiting, True)
        self._close(self._arrays.copy(self._open), observation, False, cut)
        order = [(self._newest + 1 + k) % self._length for k in range(self._length)]
        return [(self._emit(index), self.owners) for index in order]

    def _close(self, which: Array, next_state: Array, done: Array, truncated: Array) -> None:
        put_where = self._arrays.put_where
        put_where(self._fields["next_state"], which[..., None], next_state)
        put_where(self._fields["done"], which, done)
        put_where(self._fields["truncated"], which, truncated)
        self._open &= ~which

    def _emit(self, index: int) -> Array:
        fields = self._fields
        for name, sums in self._sums.items():
            fields[name][index] = sums[index]
        fields["time_diff"][index] = self._spans[index]
        if self._draw_heads:
            fields["bootstrap_mask"][index] = self._draw_heads(fields["bootstrap_mask"].shape[1:])
        self.owners = self._arrays.copy(self._held[index])
        rows = self._rows[index] if self._whole[index] else self._rows[index][self.owners]
        self._held[index] = self._whole[index] = False
        return rows
