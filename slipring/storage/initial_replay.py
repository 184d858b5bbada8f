"""Rows that a new run's replay starts with: an earlier run's, or demonstrations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import torch

from slipring.configs import Config, ConfigError
from slipring.data.fields import FIELDS, OBSERVATION
from slipring.data.schema import RowSchema
from slipring.data.transitions import TransitionBatch
from slipring.policies.actions import ActionChoices, Actions
from slipring.storage import checkpoints
from slipring.storage.loading import load_replay


@dataclass(frozen=True, kw_only=True)
class InitialReplay:
    path: Path
    config: Config
    schema: RowSchema
    actions: Actions

    @classmethod
    def of(cls, config: Config, schema: RowSchema, actions: Actions) -> Self | None:
        if (path := config.training.initial_replay) is None:
            return None
        return cls(
            path=Path(path).expanduser().absolute(), config=config, schema=schema, actions=actions
        )

    def rows(self) -> torch.Tensor:
        """Packed for this run. Raises `ConfigError` unless they fit it."""
        try:
            batch = self._load()
            return self._pack(batch[-self.config.algo.replay_capacity :])
        except (
            OSError,
            ValueError,
            TypeError,
            checkpoints.CheckpointError,
            safetensors.SafetensorError,
        ) as error:
            raise ConfigError("training.initial_replay", f"{self.path}: {error}") from None

    def _load(self) -> TransitionBatch:
        if not self.path.is_dir():
            return TransitionBatch.load(self.path)
        batch, earlier = load_replay(self.path), next(checkpoints.readable(self.path))
        if earlier.actions != self.actions:
            raise ValueError("its action space differs, so its actions would mean other things")
        summed = earlier.config.algo.n_step > 1 or "cum_reward" in self.schema.fields
        if summed and earlier.config.algo.gamma != self.config.algo.gamma:
            raise ValueError(f"its rewards are summed with gamma {earlier.config.algo.gamma}")
        return batch

    def _pack(self, batch: TransitionBatch) -> torch.Tensor:
        rows = torch.zeros(len(batch), self.schema.nbytes, dtype=torch.uint8)
        for name, view in self.schema.views(rows).items():
            value = self._field(batch, name, view)
            if FIELDS[name]["dtype"] != OBSERVATION:
                _copy(name, view, value)
                continue
            for leaf in self.schema.layout.leaves:
                try:
                    part = leaf.pick(value)
                except (KeyError, IndexError, TypeError):
                    raise ValueError(f"{name} lacks {leaf.name!r}") from None
                _copy(f"{name} {leaf.name!r}", leaf.view(view), part)
        self._check_actions(batch.action)
        return rows

    def _field(self, batch: TransitionBatch, name: str, view: torch.Tensor) -> Any:
        """Its value, or the one that goes without saying."""
        value = getattr(batch, name)
        if name == "bootstrap_mask" and (value is None or value.shape != view.shape):
            seed = torch.Generator().manual_seed(self.config.training.seed)
            return torch.rand(view.shape, generator=seed) < self.config.algo.head_probability
        if value is not None:
            return value
        if name in ("time_diff", "weight"):
            return torch.ones_like(view)
        if name == "next_state" and batch.done.all():
            return batch.state
        raise ValueError(f"it has no {name}, which this algorithm needs")

    def _check_actions(self, action: torch.Tensor) -> None:
        if isinstance(self.actions, ActionChoices):
            if not ((action >= 0) & (action < self.actions.count) & (action % 1 == 0)).all():
                raise ValueError(f"actions must be indices from 0 to {self.actions.count - 1}")
        elif not (action.abs() <= 1 + 1e-6).all():
            raise ValueError("actions must be scaled from the action space to [-1, 1]")


def _copy(name: str, target: torch.Tensor, value: Any) -> None:
    if not torch.is_tensor(value) or value.shape != target.shape:
        raise ValueError(f"{name} has shape {list(value.shape)}, expected {list(target.shape)}")
    target.copy_(value)
    if not target.isfinite().all():
        raise ValueError(f"{name} is not finite")
    if not target.is_floating_point() and not (target == value).all():
        raise ValueError(f"{name} does not fit {target.dtype}")
