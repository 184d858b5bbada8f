"""Which rows of the replay make each batch."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from slipring.configs.schema import ReplayConfig
from slipring.data.tensors import Tensors
from slipring.learner import priorities
from slipring.learner.compiled_step import CompiledStep
from slipring.learner.replay import Replay, Shard


class Sampler:
    """The sampler that draws rows uniformly.

    Several learners draw the same random numbers, for the whole batch, and each uses its part.
    """

    _draw_type = torch.int64

    def __init__(self, replay: Replay, size: int, shard: Shard, device: str) -> None:
        self._replay = replay
        self._draws = torch.zeros(shard.count, size, dtype=self._draw_type, device=device)
        self._own_draws = self._draws[shard.rank]
        # Its own calls, to be compiled with the update.
        self.steps: list[CompiledStep] = []
        # The tensors that `weigh` and `learn` get, and all that it ever changes.
        self.feedback: Tensors = {}
        self.tensors: Tensors = {"draws": self._draws}

    def sample(self, number: int, generator: torch.Generator, rows: Tensor) -> bool:
        """Fill `rows` with the batch for update `number`, from 0. False if there is none."""
        self._draws.random_(generator=generator)
        self._replay.gather(self._replay.locate(self._own_draws), rows)
        return True

    def added(self, rows: Tensor) -> None:
        """These rows have just gone into the replay."""

    def updated(self, number: int) -> None:
        """Update `number` has been made."""

    @staticmethod
    def weigh(fields: Tensors, feedback: Tensors) -> Tensors:
        """A batch's fields, with the weights that undo the sampler's bias. Part of the update."""
        return fields

    @staticmethod
    def learn(errors: Tensor | None, feedback: Tensors) -> None:
        """Take each row's error. Part of the update."""

    def randomize(self) -> None:
        """Make up a state in which its calls can be checked."""

    def snapshot(self) -> Tensors:
        """A copy of its state, on the CPU."""
        return {}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """The replay must hold its rows already."""


class PrioritizedSampler(Sampler):
    """The sampler that draws rows in proportion to a power of their last TD error."""

    _draw_type = torch.float32

    def __init__(
        self, replay: Replay, size: int, shard: Shard, device: str, config: ReplayConfig
    ) -> None:
        super().__init__(replay, size, shard, device)
        assert replay.priorities
        self._tree, constant = replay.priorities, partial(torch.tensor, device=device)
        self._index = torch.zeros(size, dtype=torch.int64, device=device)
        batch = {"index": self._index, "weight": torch.ones(size, device=device)}
        levels = {f"level {depth}": level for depth, level in enumerate(self._tree.levels)}
        drawing = {"uniform": self._own_draws, "exponent": constant(config.importance_exponent)}
        self.steps = [CompiledStep(_draw, {**batch, **drawing, "levels": levels})]
        self.feedback = batch | levels | {"highest": self._tree.highest}
        self.tensors |= {f"the sampler's {name}": tensor for name, tensor in self.feedback.items()}
        self.feedback["exponent"] = constant(config.priority_exponent)

    def sample(self, number: int, generator: torch.Generator, rows: Tensor) -> bool:
        self._draws.uniform_(generator=generator)
        self.steps[0].run()
        self._replay.gather(self._index, rows)
        return True

    @staticmethod
    def weigh(fields: Tensors, feedback: Tensors) -> Tensors:
        return fields | {"weight": feedback["weight"] * fields.get("weight", 1)}

    @staticmethod
    def learn(errors: Tensor | None, feedback: Tensors) -> None:
        if errors is None:
            raise ValueError("prioritised replay needs the update to return `errors`")
        levels = [tensor for name, tensor in feedback.items() if name.startswith("level")]
        index, exponent, highest = (feedback[name] for name in ("index", "exponent", "highest"))
        priorities.reassess(index, errors.detach(), exponent, highest, levels)

    def randomize(self) -> None:
        # Different rows, since a GPU would write one row's priorities in any order.
        places = len(self._tree.levels[0])
        self._tree.fill(slice(0, places), 1.0)
        self._index.copy_(torch.arange(len(self._index)) % places)
        self._draws.fill_(0.5)

    def snapshot(self) -> Tensors:
        highest = self._tree.highest.to("cpu", copy=True)
        return {"replay.priorities": self._replay.read_priorities(), "replay.highest": highest}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        if "replay.highest" in snapshot:
            self._tree.highest.copy_(snapshot["replay.highest"])
            # If rows were lost, the rest start again with equal priorities.
            if len(snapshot["replay.priorities"]) == len(self._replay):
                self._replay.set_priorities(snapshot["replay.priorities"])


def _draw(
    *, index: Tensor, weight: Tensor, uniform: Tensor, exponent: Tensor, levels: Tensors
) -> tuple[()]:
    return priorities.draw(index, weight, uniform, exponent, *levels.values())
