"""An algorithm's state on a device, with the replay, sampler and compiled steps that train it."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slipring.algorithms import Algorithm, OnPolicyAlgorithm
from slipring.algorithms.algorithm import STEPS_TRAINED
from slipring.compiling.binding import Arguments
from slipring.compiling.compiler import Builds
from slipring.compiling.cuda import deterministic_kernels
from slipring.compiling.side_thread import SideThread
from slipring.configs.schema import ReplayConfig
from slipring.data.arrays import HOST
from slipring.data.examples import example_rows
from slipring.data.schema import RowSchema
from slipring.data.tensors import Tensors
from slipring.ipc.pacing import Pacing
from slipring.learner.compiled_step import CompiledStep, StepCompiler
from slipring.learner.frames import FrameReplay, FrameStorage
from slipring.learner.replay import WHOLE, Replay, Shard
from slipring.learner.rollouts import Passes, RolloutSampler
from slipring.learner.samplers import PrioritizedSampler, Sampler
from slipring.learner.sequences import SequenceSampler
from slipring.learner.update_step import InPlaceUpdate
from slipring.policies.averaging import Mean

# Updates that a GPU is given at once, between which the learner attends to nothing else.
MOST_QUEUED = 16
# From so many multiplications a thread, one team is as fast as two, and needs one build less.
# The figure for bfloat16 is an estimate.
TEAM_WORK = {torch.float32: 50_000_000, torch.bfloat16: 200_000_000}
# What the learning rates are multiplied by, once this share of the run's steps is trained on.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda share: 1 - share,
    "cosine": lambda share: (1 + math.cos(math.pi * share)) / 2,
}


@dataclass(frozen=True, kw_only=True)
class UpdaterSpec:
    """What an `Updater` is built from."""

    algorithm: Algorithm
    schema: RowSchema
    replay: ReplayConfig
    # Over all learners, as the replay's capacity is.
    batch_size: int
    # None stores whole rows.
    frames: FrameStorage | None
    # One for each learner.
    devices: tuple[str, ...]
    seed: int
    # Skip non-finite steps, where the host cannot afford to look at each.
    guarded: bool
    # Use only those GPU kernels whose results repeat bit for bit.
    deterministic: bool
    # Whether a failure to compile is an error.
    must_compile: bool
    # On-policy, how each rollout is trained on.
    passes: Passes | None
    # `linear` and `cosine` take the learning rates to `final_share` of themselves, over the run.
    schedule: str
    final_share: float
    pacing: Pacing

    @property
    def sharded(self) -> bool:
        """Whether several learners split the replay. Rollouts and sequences need all of it."""
        return self.passes is None and self.algorithm.recurrent is None


class Updater:
    """The owner of an algorithm's tensors, which stores rows and makes updates from them.

    Every tensor keeps its address for life, since compiled graphs work on them in place.
    """

    def __init__(self, spec: UpdaterSpec, shard: Shard = WHOLE, mean: Mean | None = None) -> None:
        algorithm, device = spec.algorithm, spec.devices[shard.rank]
        self._spec, self.shard, size = spec, shard, spec.batch_size // shard.count
        self.schema = spec.schema
        weights_seed, draws_seed = np.random.SeedSequence(spec.seed).generate_state(2).tolist()
        initial = algorithm.initial_state(torch.Generator().manual_seed(weights_seed))
        self.state = {name: tensor.to(device, copy=True) for name, tensor in initial.items()}
        self.device, self.policy_weights = device, [*algorithm.policy_weights(self.state).values()]
        self._generator = torch.Generator(device).manual_seed(draws_seed)
        self.replay = _make_replay(spec, shard, device)
        # The batch. Each of its sequences has rows ahead of those that are trained.
        extra = (
            size // spec.replay.sequence_length * algorithm.burn_in if algorithm.recurrent else 0
        )
        self.rows = torch.zeros(size + extra, spec.schema.nbytes, dtype=torch.uint8, device=device)
        self._noise = torch.zeros(shard.count, size, algorithm.update_noise, device=device)
        self._counts = torch.zeros(2, device=device)
        self._totals = {name: torch.zeros(2, device=device) for name in algorithm.metrics}
        constant = partial(torch.tensor, dtype=torch.float32, device=device)
        numbers = algorithm.hyperparameters()
        self._constants = {name: constant(value) for name, value in numbers.items()}
        self._rates = {k: v for k, v in numbers.items() if k.endswith("learning_rate")}
        self._unmade = 0

        arguments, steps = self._arguments(), {}
        self._sampler = self._make_sampler(size, arguments)
        arguments = {**arguments, "noise": self._noise[shard.rank], "counts": self._counts}
        arguments |= {"totals": self._totals, "sampling": self._sampler.feedback}
        for function in dict.fromkeys(algorithm.cycle):
            update = InPlaceUpdate(
                function=function,
                schema=spec.schema,
                sampler=type(self._sampler),
                guarded=spec.guarded,
                mean=mean,
            )
            steps[function] = CompiledStep(update, arguments)
        self._cycle = [steps[function] for function in algorithm.cycle]
        self.steps = [*steps.values(), *self._sampler.steps]
        # How the steps run.
        self.form, self.side = "eager", SideThread()
        self._kernels = deterministic_kernels if spec.deterministic else contextlib.nullcontext

    @property
    def split_share(self) -> float:
        """The share of its kinds of update that run as two pieces."""
        return 0 if self.form == "eager" else self.side.calls / len(set(self._cycle))

    def _arguments(self) -> Arguments:
        """The state, and the batch as `as_batch` takes it."""
        batch = self._spec.schema.unpack(self.rows, list)
        observations = {name: part for name, part in batch.items() if isinstance(part, list)}
        return {
            "state": self.state | self._constants,
            "fields": {name: part for name, part in batch.items() if name not in observations},
            "leaves": {(k, i): leaf for k, v in observations.items() for i, leaf in enumerate(v)},
        }

    def _make_sampler(self, size: int, arguments: Arguments) -> Sampler:
        spec, replay, shard, algorithm = self._spec, self.replay, self.shard, self._spec.algorithm
        if isinstance(algorithm, OnPolicyAlgorithm):
            assert spec.passes
            return RolloutSampler(
                replay, algorithm, spec.schema, spec.passes, shard, self.rows, arguments
            )
        if algorithm.recurrent:
            sequences = size // spec.replay.sequence_length
            return SequenceSampler(replay, spec.schema, sequences, shard, self.device)
        if spec.replay.prioritized:
            return PrioritizedSampler(replay, size, shard, self.device, spec.replay)
        return Sampler(replay, size, shard, self.device)

    def start_builds(self) -> Builds | None:
        """Begin to compile in the background, on a CPU. Updates are eager until `compile`."""
        return self._compiler().start_builds()

    def compile(self, warn: Callable[[str], None] = print, builds: Builds | None = None) -> None:
        """Compile the steps, and on a GPU capture them. `warn` hears of a form that is dropped."""
        self.form = self._compiler().speed_up(warn, builds, must_compile=self._spec.must_compile)

    def _compiler(self) -> StepCompiler:
        own = {"rows": self.rows, "noise": self._noise, "the counts": self._counts}
        own |= {f"the metric {name}": total for name, total in self._totals.items()}
        return StepCompiler(
            steps=self.steps,
            tensors=self.state | own | self._sampler.tensors,
            randomize=partial(self._randomize, np.random.default_rng(0)),
            kernels=self._kernels,
            unanimous=self._unanimous,
            side=self.side if self._gains_from_pieces() else None,
        )

    def _gains_from_pieces(self) -> bool:
        algorithm, threads = self._spec.algorithm, torch.get_num_threads()
        return threads > 1 and algorithm.work(len(self.rows)) < threads * TEAM_WORK[algorithm.dtype]

    def _unanimous(self, fine: bool) -> bool:
        return fine

    def _randomize(self, generator: np.random.Generator) -> None:
        """Make up a batch, and a state in which rounding cannot change an update much."""
        uniform = HOST.sampler("uniform", generator)
        actions = self._spec.algorithm.actions.random(uniform, len(self.rows), None)
        self.rows.copy_(torch.from_numpy(example_rows(self._spec.schema, actions, generator)))
        self._noise.copy_(torch.from_numpy(generator.standard_normal(self._noise.shape)))
        for tensor in self.state.values():
            if tensor.is_floating_point():
                # From moments of zero, Adam steps by the sign of even the smallest gradient.
                tensor.add_(1e-4)
        self._sampler.randomize()

    def add(self, rows: Tensor) -> None:
        self.replay.add(rows)
        self._sampler.added(rows)

    def start_at(self, number: int) -> None:
        self.replay.start_at(number)

    def read(self, start: int, stop: int) -> Tensor:
        """The rows of those numbers, on the CPU. A saving thread may call it."""
        return self.replay.read(start, stop)

    def update(self, done: int, most: int = 1) -> int:
        """Follow `done` updates with one, or on a GPU queue up to `most`. Returns how many."""
        count = min(most, MOST_QUEUED) if self.rows.is_cuda else 1
        with self._kernels():
            for number in range(done, done + count):
                if not self._sampler.sample(number, self._generator, self.rows):
                    self._unmade += 1
                    continue
                self._follow_schedules(number)
                self._noise.normal_(generator=self._generator)
                self._cycle[number % len(self._cycle)].run()
                self._sampler.updated(number)
        return count

    def _follow_schedules(self, number: int) -> None:
        pacing = self._spec.pacing
        if schedule := _SCHEDULES.get(self._spec.schedule):
            share = pacing.steps_trained(number) / max(
                1, pacing.total_steps - pacing.learning_starts
            )
            final = self._spec.final_share
            for name, rate in self._rates.items():
                self._constants[name].fill_(
                    rate * (final + (1 - final) * schedule(min(1.0, share)))
                )
        if STEPS_TRAINED in self._constants:
            self._constants[STEPS_TRAINED].fill_(pacing.steps_trained(number + 1))

    def take_unmade(self) -> int:
        """How many updates since the last call had no batch."""
        unmade, self._unmade = self._unmade, 0
        return unmade

    def read_metrics(self) -> tuple[dict[str, float], int, int]:
        """Since the last call: the means, the updates, and those skipped. Waits for the device."""
        pairs = [self._counts, *self._totals.values()]
        (updates, skipped), *figures = torch.stack(pairs).tolist()
        for pair in pairs:
            pair.zero_()
        named = zip(self._totals, figures, strict=True)
        return {name: total / n for name, (total, n) in named if n}, int(updates), int(skipped)

    def snapshot(self) -> Tensors:
        """A copy of the state, the sampler's state and the random generator, on the CPU."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.state.items()}
        rng = {f"rng.{self.rows.device.type}": self._generator.get_state()}
        return tensors | self._sampler.snapshot() | rng

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """The inverse of `snapshot`. The replay must hold its rows already."""
        for name, tensor in self.state.items():
            tensor.copy_(snapshot[name])
        # Another kind of device has another generator, whose stream this run has not used.
        if (rng := snapshot.get(f"rng.{self.rows.device.type}")) is not None:
            self._generator.set_state(rng)
        self._sampler.restore(snapshot)

    def close(self) -> None:
        self.side.close()


def _make_replay(spec: UpdaterSpec, shard: Shard, device: str) -> Replay:
    capacity, prioritized = spec.replay.replay_capacity, spec.replay.prioritized
    if spec.frames:
        return FrameReplay(capacity, spec.frames, device, prioritized=prioritized)
    return Replay(
        capacity,
        spec.schema.nbytes,
        device,
        prioritized=prioritized,
        shard=shard if spec.sharded else WHOLE,
    )
