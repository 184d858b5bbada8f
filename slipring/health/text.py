"""Figures and users' text, as they are shown on a terminal."""

from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def figure(value: float | None) -> str:
    """A return or a rate, to at least four significant digits."""
    return "-" if value is None else format(value, ",.1f" if abs(value) >= 100 else ".4g")


def score_words(metrics: Mapping[str, Any]) -> str:
    """The return and success rate; or until each environment has ended an episode, the reward."""
    if metrics.get("mean_return") is None and metrics.get("mean_reward") is not None:
        return f"reward {figure(metrics['mean_reward'])} a step"
    success = metrics.get("success_rate")
    words = f"return {figure(metrics.get('mean_return'))}"
    return words if success is None else f"{words}  success {success:.0%}"


def progress_line(metrics: Mapping[str, Any], total_steps: int, state: str) -> str:
    """A run's progress on one line."""
    parts = [
        f"{metrics['wall_seconds']:.0f} s",
        f"{metrics['env_steps'] - metrics['rows_lost']:,}/{total_steps:,}",
        score_words(metrics),
        f"{metrics['steps_per_second']:,.0f} steps/s",
        f"{metrics['updates_per_second']:,.0f} updates/s",
        state,
    ]
    if dropped := metrics.get("episodes_dropped"):
        parts.insert(-1, f"{dropped:,} episodes dropped")
    return "  ".join(parts)
