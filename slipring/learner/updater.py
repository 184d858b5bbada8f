"""An algorithm's state and replay on a device, and the calls that move them on."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slipring.algorithms import Algorithm
from slipring.compiling.compiler import Function, compile_calls
from slipring.compiling.cuda import capture, deterministic_kernels
from slipring.compiling.verification import Call, restoring, step_down, verify
from slipring.data.examples import example_rows
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors
from slipring.learner import priorities
from slipring.learner.frames import FrameReplay
from slipring.learner.replay import WHOLE, Replay, Shard
from slipring.learner.update_step import InPlaceUpdate
from slipring.policies.averaging import Mean

# Updates that a GPU is given at once, between which the learner attends to nothing else.
MOST_QUEUED = 16


@dataclass(frozen=True, kw_only=True)
class UpdaterPlan:
    algorithm: Algorithm
    schema: RowSchema
    # Over all learners, as the replay's capacity is.
    batch_size: int
    # How far back a row may find its frames; None stores whole rows.
    frame_reach: int | None
    device: str
    seed: int
    # Skip non-finite steps, where the host cannot afford to look at each.
    guarded: bool
    # Use only those GPU kernels whose results repeat bit for bit.
    deterministic: bool
    # Whether a failure to compile is an error.
    must_compile: bool


class Updater:
    """Every tensor keeps its address for life: compiled graphs work on them in place.

    Several learners draw the same random numbers, for the whole batch, and each uses its part.
    """

    def __init__(self, plan: UpdaterPlan, shard: Shard = WHOLE, mean: Mean | None = None) -> None:
        algorithm, config, device = plan.algorithm, plan.algorithm.config, plan.device
        self._plan, self.shard = plan, shard
        weights_seed, draws_seed = np.random.SeedSequence(plan.seed).generate_state(2).tolist()
        initial = algorithm.initial_state(torch.Generator().manual_seed(weights_seed))
        self.state = {name: tensor.to(device, copy=True) for name, tensor in initial.items()}
        self._generator = torch.Generator(device).manual_seed(draws_seed)
        self.replay = self._make_replay()
        constant = partial(torch.tensor, dtype=torch.float32, device=device)
        constants = {name: constant(v) for name, v in algorithm.hyperparameters().items()}

        size, tree = plan.batch_size // shard.count, self.replay.priorities
        self.rows = torch.zeros(size, plan.schema.nbytes, dtype=torch.uint8, device=device)
        self._noise = torch.zeros(shard.count, size, algorithm.update_noise, device=device)
        kind = torch.float32 if tree else torch.int64
        self._draws = torch.zeros(shard.count, size, dtype=kind, device=device)
        self._own_draws = self._draws[shard.rank]
        self._totals = torch.zeros(2 * len(algorithm.metrics) + 2, device=device)
        parts = plan.schema.unpack(self.rows, list)
        tensors = [
            *self.state.values(),
            *constants.values(),
            *(tensor for v in parts.values() for tensor in (v if isinstance(v, list) else [v])),
            self._noise[shard.rank],
            self._totals,
        ]
        # All that a call or a made-up batch may change.
        self._tensors = self.state | {"rows": self.rows, "noise": self._noise, "draws": self._draws}
        self._tensors["the metrics"] = self._totals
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
            self._tensors |= {"drawn rows": self._index, "importance weights": weight}
            self._tensors |= {
                f"priorities {i}": t for i, t in enumerate([tree.highest, *tree.levels])
            }
        self._run: list[Call] = [partial(f, *t) for f, t in self.calls]
        # How the calls run.
        self.form = "eager"
        self._kernels = deterministic_kernels if plan.deterministic else contextlib.nullcontext

    def _make_replay(self) -> Replay:
        plan, config = self._plan, self._plan.algorithm.config
        capacity, prioritized = config.replay_capacity, config.prioritized
        if reach := plan.frame_reach:
            return FrameReplay(
                capacity, plan.schema, plan.device, prioritized=prioritized, reach=reach
            )
        width = plan.schema.nbytes
        return Replay(capacity, width, plan.device, prioritized=prioritized, shard=self.shard)

    def compile(self, warn: Callable[[str], None] = print) -> None:
        """Compile the calls, and on a GPU capture them. No state changes.

        Each step is kept only if it works and agrees with the eager update; `warn` hears of one
        that is not.
        """
        eager = self._run

        def compiled() -> list[Call]:
            pairs = zip(compile_calls(self.calls), self.calls, strict=True)
            return [partial(run, list(tensors)) for run, (_, tensors) in pairs]

        if error := self._adopt(compiled, eager):
            if self._plan.must_compile:
                raise error
            instead = "the eager one is captured" if self.rows.is_cuda else "it runs eagerly"
            warn(step_down(error, "Compiling the update", instead))
        else:
            self.form = "compiled"
        if not self.rows.is_cuda:
            return
        if error := self._adopt(lambda: [capture(run) for run in self._run], eager):
            warn(step_down(error, "Capturing the update", "it runs eagerly, with no CUDA graph"))
        else:
            self.form = "captured" if self.form == "eager" else "compiled and captured"

    def _adopt(self, make: Callable[[], list[Call]], eager: list[Call]) -> Exception | None:
        """Run the calls that `make` gives from now on, or return why not."""
        runs: list[Call] = []
        randomize = partial(self._randomize, np.random.default_rng(0))

        def check(index: int) -> None:
            verify(runs[index], eager[index], self._tensors, randomize)

        checks = [partial(check, index) for index in range(len(eager))]
        stages: list[Callable[[], None]] = [lambda: runs.extend(make()), *checks]
        for stage in stages:
            failure = None
            try:
                with restoring(self._tensors), self._kernels():
                    stage()
            except Exception as error:
                failure = error
            if not self._unanimous(failure is None):
                return failure or RuntimeError("another learner failed")
        self._run = runs
        return None

    def _unanimous(self, fine: bool) -> bool:
        """Whether it holds for every learner, since all must go on making the same calls."""
        return fine

    def _randomize(self, generator: np.random.Generator) -> None:
        """Make up a batch, and a state in which rounding cannot change an update much."""
        plan, size = self._plan, len(self.rows)
        choices = getattr(plan.algorithm.actions, "count", None)
        self.rows.copy_(torch.from_numpy(example_rows(plan.schema, size, choices, generator)))
        self._noise.copy_(torch.from_numpy(generator.standard_normal(self._noise.shape)))
        for tensor in self.state.values():
            if tensor.is_floating_point():
                # From moments of zero, Adam steps by the sign of even the smallest gradient.
                tensor.add_(1e-4)
        if tree := self.replay.priorities:
            # Different rows, since a GPU would write one row's priorities in any order.
            tree.fill(slice(0, len(tree.levels[0])), 1.0)
            self._index.copy_(torch.arange(size) % len(tree.levels[0]))
            self._draws.fill_(0.5)

    def add(self, rows: Tensor) -> None:
        self.replay.add(rows)

    def start_at(self, number: int) -> None:
        self.replay.start_at(number)

    def read(self, start: int, stop: int) -> Tensor:
        """The rows of those numbers, on the CPU. A saving thread may call it."""
        return self.replay.read(start, stop)

    def update(self, done: int, most: int = 1) -> int:
        """Follow `done` updates with one, or on a GPU queue several, up to `most`. How many."""
        count, replay = min(most, MOST_QUEUED) if self.rows.is_cuda else 1, self.replay
        with self._kernels():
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
        return count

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
