"""`training.best_by`: which of two checkpoints is the better."""

import math

from slipring.data.progress import Progress

# What each metric's other names are, in the metrics and in an evaluation.
_FIELDS = {"return": "mean_return", "length": "mean_length", "success_rate": "success_rate"}
# Those that training episodes give too.
FROM_TRAINING = ("mean_return", "success_rate")


def metric_name(best_by: str) -> str:
    """A field of `Progress`, or `final/NAME` for a number in the episodes' last `info`."""
    name = best_by.removeprefix("-").strip().removeprefix("eval_")
    return _FIELDS.get(name.removeprefix("mean_")) or f"final/{name.removeprefix('final/')}"


def metric_value(progress: Progress, best_by: str) -> float | None:
    name = metric_name(best_by)
    if name in _FIELDS.values():
        return getattr(progress, name)
    return progress.final_info.get(name.removeprefix("final/"))


def rank(progress: Progress, best_by: str) -> tuple[bool, float, float]:
    """Higher is better. A score that rests on enough episodes wins, and the return breaks a tie."""
    value, sign = metric_value(progress, best_by), -1 if best_by.startswith("-") else 1
    mean_return = -math.inf if progress.mean_return is None else progress.mean_return
    return progress.complete, -math.inf if value is None else sign * value, mean_return
