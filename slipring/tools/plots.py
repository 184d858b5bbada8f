"""Curves of one or many runs, with bands over seeds."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from slipring.health.files import NotARunError, describe, read_metrics, step_key
from slipring.health.text import printable

POINTS = 300
COLUMNS = 3
# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = ("training.seed", "training.run_dir")


class Curve(NamedTuple):
    """The points of one metric of one run."""

    x: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, points: Iterable[Sequence[Any]]) -> Self:
        known = np.array([point for point in points if None not in point], float).reshape(-1, 2)
        return cls(*known.T)


def plot_runs(run_dirs: Sequence[Path], metric: str | None, out: Path) -> None:
    """Draw a metric of these runs into `out`.

    With no `metric`, the return; or if no episode has ended, the reward of a step.
    """
    metrics, curves = [read_metrics(path) for path in run_dirs], dict[Any, Any]()
    if metric is None:
        ended = any(line.get("mean_return") is not None for lines in metrics for line in lines)
        metric = "mean_return" if ended else "mean_reward"
    if not any(isinstance(line.get(metric), int | float) for lines in metrics for line in lines):
        known = {
            k
            for lines in metrics
            for m in lines
            for k, v in m.items()
            if isinstance(v, int | float)
        }
        raise NotARunError(
            f"no values of {metric!r}; there are: {', '.join(sorted(known)) or 'none'}"
        )
    for label, lines in zip(_labels(run_dirs), metrics, strict=True):
        by_steps = Curve.of((line.get(step_key(metric)), line.get(metric)) for line in lines)
        by_seconds = Curve.of((line["wall_seconds"], line.get(metric)) for line in lines)
        if step_key(metric) != "env_steps" and lines:
            clock = Curve.of((line["env_steps"], line["wall_seconds"]) for line in lines)
            steps, first = np.unique(clock.x, return_index=True)
            by_seconds = Curve(np.interp(by_steps.x, steps, clock.y[first]), by_steps.y)
        for axis, curve in (("steps", by_steps), ("seconds", by_seconds)):
            curves.setdefault((metric, axis), {}).setdefault(label, []).append(curve)
    draw_panels(curves, out)


def _labels(run_dirs: Sequence[Path]) -> list[str]:
    """Each run's experiment: the name of its folders, and the settings that tell it from others."""
    configs = [
        {
            f"{section}.{key}": _short(value)
            for section, entries in describe(path)["config"].items()
            for key, value in entries.items()
        }
        for path in run_dirs
    ]
    shared = [key for key in configs[0] if all(key in config for config in configs)]
    varied = [k for k in shared if k not in _INCIDENTAL and len({c[k] for c in configs}) > 1]
    experiments = [tuple(config[key] for key in varied) for config in configs]
    labels = []
    for number, experiment in enumerate(experiments):
        pairs = zip(run_dirs, experiments, strict=True)
        names = [path.absolute().name for path, other in pairs if other == experiment]
        name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        settings = [f"{key.partition('.')[2]}={configs[number][key].words}" for key in varied]
        labels.append(f"{name}: {', '.join(settings)}" if settings else name)
    return labels


class _Setting(NamedTuple):
    exact: str
    words: str


def _short(value: Any) -> _Setting:
    """A config's value, and that with its numbers cut to three digits."""
    exact = json.dumps(value)
    words = json.dumps(json.loads(exact, parse_float=lambda text: f"{float(text):.3g}"))
    return _Setting(exact, words.replace('"', ""))


def draw_panels(
    panels: Mapping[tuple[str, str], Mapping[str, Sequence[Curve]]], out: str | os.PathLike[str]
) -> None:
    """Panels by title and x label. Curves under one label become a mean and a band."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    columns = min(COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    # Users' names are text, and not formulas.
    with rc_context({"text.parse_math": False}):
        labels = list(dict.fromkeys(label for groups in panels.values() for label in groups))
        height = 3.0 * rows + 0.6 + 0.2 * len(labels)
        figure, legend = Figure((4.4 * columns + 1, height), layout="constrained"), dict[str, Any]()
        for place, ((title, unit), groups) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=printable(title), xlabel=unit)
            for label, curves in groups.items():
                if curves := [curve for curve in curves if len(curve.x)]:
                    line = _band(axes, curves, f"C{labels.index(label)}")
                    legend.setdefault(label, (line, _caption(label, len(curves), 55 * columns)))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            axes.yaxis.set_major_formatter(lambda value, _: _tick(value))
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        handles, captions = zip(*legend.values(), strict=True)
        figure.legend(handles, captions, loc="outside lower left", fontsize="small", frameon=False)
        figure.savefig(out, dpi=90)


def _tick(value: float) -> str:
    from matplotlib import ticker

    return ticker.EngFormatter(sep="")(value) if abs(value) >= 10_000 else f"{value:.5g}"


def _caption(label: str, seeds: int, width: int) -> str:
    words = printable(label if len(label) < width else f"{label[: width - 1]}…")
    return words + f" ({seeds} seeds)" * (seeds > 1)


def _band(axes: Any, curves: Sequence[Curve], color: str) -> Any:
    """Draw from the lowest seed to the highest. One that has ended keeps its last value."""
    if len(curves) == 1:
        return axes.plot(*curves[0], color=color, marker="." if len(curves[0].x) < 20 else None)[0]
    x = np.linspace(max(c.x[0] for c in curves), max(c.x[-1] for c in curves), POINTS)
    values = np.array([np.interp(x, *curve) for curve in curves])
    axes.fill_between(x, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
    return axes.plot(x, values.mean(0), color=color)[0]
