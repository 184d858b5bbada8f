"""An algorithm's state and replay on a device, and the calls that move them on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slipring.algorithms import Algorithm
from slipring.compiling.compiler import Function, compile_calls
from slipring.compiling.cuda import capture
from slipring.data.layout import round_up
from slipring.data.schema import RowSchema
from slipring.learner import priorities
from slipring.learner.frames import FrameReplay
from slipring.learner.graph import InPlaceUpdate
from slipring.learner.replay import WHOLE, Replay, Share
from slipring.policies.averaging import Mean
from slipring.policies.networks import Tensors

# A captured graph holds one step's updates, or about this many if those are more.
MOST_CAPTURED = 16


@dataclass(frozen=True, kw_only=True)
class UpdaterPlan:
    algorithm: Algorithm
    schema: RowSchema
    # Over all learners, as the replay's capacity is.
    batch_size: int
    updates_per_step: int
    # How far back a row may find its frames; None stores whole rows.
    frame_reach: int | None
    device: str
    seed: int
    # Skip non-finite steps, where the host cannot afford to look at each.
    guarded: bool


class Updater:
    """Every tensor keeps its address for life: compiled graphs work on them in place.

    Several learners draw the same random numbers, for the whole batch, and each uses its part.
    """

    def __init__(self, plan: UpdaterPlan, share: Share = WHOLE, mean: Mean | None = None) -> None:
        algorithm, config, device = plan.algorithm, plan.algorithm.config, plan.device
        self._plan, self.share = plan, share
        weights_seed, draws_seed = np.random.SeedSequence(plan.seed).generate_state(2).tolist()
        initial = algorithm.initial_state(torch.Generator().manual_seed(weights_seed))
        self.state = {name: tensor.to(device, copy=True) for name, tensor in initial.items()}
        self._generator = torch.Generator(device).manual_seed(draws_seed)
        self.replay = self._make_replay()
        constant = partial(torch.tensor, dtype=torch.float32, device=device)
        constants = {name: constant(v) for name, v in algorithm.hyperparameters().items()}

        size, tree = plan.batch_size // share.count, self.replay.priorities
        self.rows = torch.zeros(size, plan.schema.nbytes, dtype=torch.uint8, device=device)
        self._noise = torch.zeros(share.count, size, algorithm.update_noise, device=device)
        kind = torch.float32 if tree else torch.int64
        self._draws = torch.zeros(share.count, size, dtype=kind, device=device)
        self._own_draws = self._draws[share.rank]
        self._totals = torch.zeros(2 * len(algorithm.metrics) + 2, device=device)
        parts = plan.schema.unpack(self.rows, list)
        tensors = [
            *self.state.values(),
            *constants.values(),
            *(tensor for v in parts.values() for tensor in (v if isinstance(v, list) else [v])),
            self._noise[share.rank],
            self._totals,
        ]
        # Each function with its arguments: the cycle's distinct updates, and then the draw.
        self.calls: list[tuple[Function, Sequence[Tensor]]] = []
        distinct = list(dict.fromkeys(algorithm.cycle))
        self._cycle = [distinct.index(function) for function in algorithm.cycle]
        for function in distinct:
            update = InPlaceUpdate(
                function=function,
                metrics=algorithm.metrics,
                state_names=(*self.state, *constants),
                fields={k: len(v) if isinstance(v, list) else None for k, v in parts.items()},
                guarded=plan.guarded,
                mean=mean,
            )
            self.calls.append((update, tensors))
        if tree:
            self._index = torch.zeros(size, dtype=torch.int64, device=device)
            weight = torch.ones(size, device=device)
            alpha, beta = map(constant, (config.priority_exponent, config.importance_exponent))
            tensors += [weight, self._index, alpha, tree.highest, *tree.levels]
            drawing = [self._index, weight, self._own_draws, beta, *tree.levels]
            self.calls.append((priorities.draw, drawing))
        self._run: list[Callable[[], object]] = [partial(f, *t) for f, t in self.calls]
        self._captured: Callable[[], object] | None = None
        self._stride = round_up(min(plan.updates_per_step, MOST_CAPTURED), len(self._cycle))

    def _make_replay(self) -> Replay:
        plan, config = self._plan, self._plan.algorithm.config
        capacity, prioritized = config.replay_capacity, config.prioritized
        if reach := plan.frame_reach:
            return FrameReplay(
                capacity, plan.schema, plan.device, prioritized=prioritized, reach=reach
            )
        width = plan.schema.nbytes
        return Replay(capacity, width, plan.device, prioritized=prioritized, share=self.share)

    def compile(self) -> None:
        """Make the calls compiled graphs, and capture them on a GPU. No state changes."""
        tree = self.replay.priorities
        changing = [
            *self.state.values(),
            self._totals,
            *([tree.highest, *tree.levels] if tree else []),
        ]
        before, rng = [tensor.clone() for tensor in changing], self._generator.get_state()
        try:
            compiled = zip(compile_calls(self.calls), self.calls, strict=True)
            runs = [partial(run, list(tensors)) for run, (_, tensors) in compiled]
            for run in runs:
                run()
            self._run = [*runs]
            if self.rows.is_cuda:
                self._captured = capture(partial(self._update, 0, self._stride), self._generator)
        finally:
            for tensor, old in zip(changing, before, strict=True):
                tensor.copy_(old)
            self._generator.set_state(rng)

    def add(self, rows: Tensor) -> None:
        self.replay.add(rows)

    def start_at(self, number: int) -> None:
        self.replay.start_at(number)

    def read(self, start: int, stop: int) -> Tensor:
        """The rows of those numbers, on the CPU. A saving thread may call it."""
        return self.replay.read(start, stop)

    def update(self, done: int, most: int = 1) -> int:
        """Follow `done` updates with one, or with a captured cycle of no more than `most`."""
        if self._captured and most >= self._stride and done % len(self._cycle) == 0:
            self._captured()
            return self._stride
        self._update(done, 1)
        return 1

    def _update(self, done: int, count: int) -> None:
        replay = self.replay
        for number in range(done, done + count):
            if replay.priorities:
                self._draws.uniform_(generator=self._generator)
                self._run[-1]()
                replay.gather(self._index, self.rows)
            else:
                self._draws.random_(generator=self._generator)
                replay.gather(replay.locate(self._own_draws), self.rows)
            self._noise.normal_(generator=self._generator)
            self._run[self._cycle[number % len(self._cycle)]]()

    def read_metrics(self) -> tuple[dict[str, float], int, int]:
        """Since the last call: the means, the updates, and those skipped. Waits for the device."""
        *figures, updates, skipped = self._totals.tolist()
        self._totals.zero_()
        names = self._plan.algorithm.metrics
        triples = zip(names, figures, figures[len(names) :], strict=False)
        return {name: total / n for name, total, n in triples if n}, int(updates), int(skipped)

    def snapshot(self) -> Tensors:
        """A copy of the state, the random generator and the priorities, on the CPU."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.state.items()}
        if tree := self.replay.priorities:
            tensors["replay.priorities"] = self.replay.read_priorities()
            tensors["replay.highest"] = tree.highest.to("cpu", copy=True)
        return tensors | {f"rng.{self.rows.device.type}": self._generator.get_state()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """The replay must hold its rows already."""
        for name, tensor in self.state.items():
            tensor.copy_(snapshot[name])
        # Another kind of device has another generator, whose stream this run has not used.
        if (rng := snapshot.get(f"rng.{self.rows.device.type}")) is not None:
            self._generator.set_state(rng)
        if (tree := self.replay.priorities) and "replay.highest" in snapshot:
            tree.highest.copy_(snapshot["replay.highest"])
            # If rows were lost, the rest start again with equal priorities.
            if len(snapshot["replay.priorities"]) == len(self.replay):
                self.replay.set_priorities(snapshot["replay.priorities"])

    def close(self) -> None:
        pass
