"""Rows that a new run's replay starts with: an earlier run's, or demonstrations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import torch

from slipring.configs import Config, ConfigError
from slipring.data.fields import OBSERVED, REWARD, RowField, Source
from slipring.data.schema import RowSchema
from slipring.data.transitions import TransitionBatch
from slipring.policies.actions import ActionSpec
from slipring.storage import checkpoints
from slipring.storage.loading import load_replay


@dataclass(frozen=True, kw_only=True)
class InitialReplay:
    """The rows that `training.initial_replay` names."""

    path: Path
    config: Config
    schema: RowSchema
    actions: ActionSpec

    @classmethod
    def of(cls, config: Config, schema: RowSchema, actions: ActionSpec) -> Self | None:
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
        summed = earlier.config.algo.n_step > 1 or self.schema.fields_from(Source.EPISODE_SUM)
        if summed and earlier.config.algo.gamma != self.config.algo.gamma:
            raise ValueError(f"its rewards are summed with gamma {earlier.config.algo.gamma}")
        return batch

    def _pack(self, batch: TransitionBatch) -> torch.Tensor:
        rows = torch.zeros(len(batch), self.schema.nbytes, dtype=torch.uint8)
        for field in self.schema.fields:
            name, view = field.name, self.schema.columns[field.name].view(rows)
            value = self._value(batch, field, view)
            if field.source not in OBSERVED:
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

    def _value(self, batch: TransitionBatch, field: RowField, view: torch.Tensor) -> Any:
        """The batch's, or the one that goes without saying."""
        value = dict(batch.items()).get(field.name)
        if field.source is Source.BERNOULLI and (value is None or value.shape != view.shape):
            seed = torch.Generator().manual_seed(self.config.training.seed)
            return torch.rand(view.shape, generator=seed) < field.value
        if value is not None:
            return value
        if field.source in (Source.SPAN, Source.CONSTANT):
            return torch.full_like(view, field.value)
        if field.source is Source.RUNNING_SUM and field.key == REWARD:
            # The rows may be in any order, so each is taken for its episode's first.
            return batch.reward
        if field.source is Source.RELABELLED:
            return torch.zeros_like(view)
        if field.source is Source.NEXT_STATE and batch.done.all():
            return batch.state
        raise ValueError(f"it has no {field.name}, which this algorithm needs")

    def _check_actions(self, actions: torch.Tensor) -> None:
        for part, columns in zip(self.actions.parts, self.actions.columns, strict=True):
            action = actions[:, columns]
            if part.count:
                if not ((action >= 0) & (action < part.count) & (action % 1 == 0)).all():
                    raise ValueError(f"actions must be indices from 0 to {part.count - 1}")
            elif part.bounded and not (action.abs() <= 1 + 1e-6).all():
                raise ValueError("actions must be scaled from the action space to [-1, 1]")


def _copy(name: str, target: torch.Tensor, value: Any) -> None:
    if not torch.is_tensor(value) or value.shape != target.shape:
        raise ValueError(f"{name} has shape {list(value.shape)}, expected {list(target.shape)}")
    target.copy_(value)
    if not target.isfinite().all():
        raise ValueError(f"{name} is not finite")
    if not target.is_floating_point() and not (target == value).all():
        raise ValueError(f"{name} does not fit {target.dtype}")
