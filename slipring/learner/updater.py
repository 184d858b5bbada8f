"""An algorithm's state on a device, and the call that moves it on by one update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slipring.algorithms import Algorithm
from slipring.data.observations import flatten_leaves
from slipring.data.schema import RowSchema
from slipring.data.transitions import TransitionBatch
from slipring.learner.compiler import compile_call
from slipring.learner.replay import Replay
from slipring.policies.networks import Tensors


@dataclass(frozen=True, kw_only=True)
class InPlaceUpdate:
    """An algorithm's update over a flat list of tensors, which is what compilers take."""

    algorithm: Algorithm
    state_names: tuple[str, ...]
    # Each batch field, with its number of leaves if it is an observation.
    fields: dict[str, int | None]

    def __call__(self, *tensors: Tensor) -> tuple[()]:
        """The state, the batch's fields, the noise, and the totals that metrics are added to."""
        *inputs, noise, totals = tensors
        supply = iter(inputs)
        state = {name: next(supply) for name in self.state_names}
        fields = {
            name: flatten_leaves([next(supply) for _ in range(leaves)]) if leaves else next(supply)
            for name, leaves in self.fields.items()
        }
        changed, metrics = self.algorithm.update(state, TransitionBatch(**fields), noise)
        values = [metrics[name] for name in self.algorithm.metrics]
        totals.add_(torch.stack([*values, totals.new_ones(())]))
        for name, tensor in changed.items():
            state[name].copy_(tensor)
        return ()


class Updater:
    """Every tensor keeps its address for life: the compiled graph works on them in place."""

    def __init__(
        self, algorithm: Algorithm, schema: RowSchema, batch_size: int, device: str, seed: int
    ) -> None:
        self._algorithm = algorithm
        weights_seed, draws_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        initial = algorithm.initial_state(torch.Generator().manual_seed(weights_seed))
        self.state = {name: tensor.to(device) for name, tensor in initial.items()}
        self._generator = torch.Generator(device).manual_seed(draws_seed)
        constants = {
            name: torch.tensor(value, dtype=torch.float32, device=device)
            for name, value in algorithm.hyperparameters().items()
        }
        self.rows = torch.zeros(batch_size, schema.nbytes, dtype=torch.uint8, device=device)
        self.noise = torch.zeros(batch_size, algorithm.update_noise, device=device)
        # Each metric's sum since it was last read, and then the count of updates.
        self._totals = torch.zeros(len(algorithm.metrics) + 1, device=device)
        parts = schema.unpack(self.rows, list)
        self.function = InPlaceUpdate(
            algorithm=algorithm,
            state_names=(*self.state, *constants),
            fields={k: len(v) if isinstance(v, list) else None for k, v in parts.items()},
        )
        self.tensors = [
            *self.state.values(),
            *constants.values(),
            *(tensor for v in parts.values() for tensor in (v if isinstance(v, list) else [v])),
            self.noise,
            self._totals,
        ]
        self.apply: Callable[[], object] = partial(self.function, *self.tensors)

    def compile(self) -> None:
        """Make `apply` one compiled graph. On failure it stays eager. The state is unchanged."""
        before = self.snapshot()
        try:
            compiled = compile_call(self.function, self.tensors)
            compiled()
            self.apply = compiled
        finally:
            self.restore(before)

    def update(self, replay: Replay) -> None:
        replay.sample(self.rows, self._generator)
        self.noise.normal_(generator=self._generator)
        self.apply()

    def read_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call. Waits for the device."""
        *sums, count = self._totals.tolist()
        self._totals.zero_()
        pairs = zip(self._algorithm.metrics, sums, strict=True)
        return {name: total / count for name, total in pairs if count}

    def snapshot(self) -> Tensors:
        """A copy of the state and the random generator, on the CPU."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.state.items()}
        return tensors | {f"rng.{self.rows.device.type}": self._generator.get_state()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(snapshot[name])
        # Another kind of device has another generator, whose stream this run has not used.
        if (rng := snapshot.get(f"rng.{self.rows.device.type}")) is not None:
            self._generator.set_state(rng)
        self._totals.zero_()
