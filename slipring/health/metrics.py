"""What goes into the next line of metrics, and the history behind the live view."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from slipring.ipc.records import EpisodeTotals, Evaluation, InfoSums, Record, Training

# The return history is thinned by half whenever it has so many values.
HISTORY = 256
# A key of `env.log_info` that has not come within so many episodes is named.
PATIENCE_EPISODES = 50


class MetricsAccumulator:
    """The sums of the workers' records since the last line of metrics."""

    def __init__(self, earlier: Mapping[str, Any], log_info: Sequence[str]) -> None:
        """`earlier` is an earlier launch's last line."""
        self._totals: Counter[str] = Counter()
        self._sums: dict[str, list[float]] = {}
        # Figures of which the latest stands: until the next line, and for good.
        self.latest: dict[str, float] = {}
        self.evaluated = dict.fromkeys(("eval_return", "eval_success_rate"))
        self._mean_reward = earlier.get("mean_reward")
        self._dropped, self._episodes = earlier.get("episodes_dropped", 0), 0
        self._missing = list(log_info)
        # The highest since the last line.
        self.policy_lag = 0

    def add(self, record: Record) -> None:
        match record:
            case EpisodeTotals():
                self._totals.update(vars(record))
                self._dropped += record.episodes_dropped
                self._episodes += record.episodes
                if self._totals["steps"]:
                    self._mean_reward = self._totals["reward_sum"] / self._totals["steps"]
            case InfoSums():
                for group, found in (("env", record.sums), ("final", record.final_sums)):
                    for name, (total, count) in found.items():
                        sums = self._sums.setdefault(f"{group}/{name}", [0.0, 0])
                        sums[:] = sums[0] + total, sums[1] + count
                for name in record.sums:
                    self._missing = [k for k in self._missing if not f"{name}.".startswith(f"{k}.")]
            case Training():
                self.latest |= record.losses
                self.policy_lag = max(self.policy_lag, record.policy_lag)
            case Evaluation():
                self.evaluated["eval_return"] = record.mean_return
                self.evaluated["eval_success_rate"] = record.success_rate
                self.latest |= {k: v for k, v in self.evaluated.items() if v is not None}
                self.latest["eval_length"] = record.mean_length
                self.latest |= {f"eval_final/{k}": mean for k, mean in record.final_info.items()}
                self.latest["eval_env_steps"] = record.env_steps

    def standing(self) -> dict[str, Any]:
        return {"mean_reward": self._mean_reward, "episodes_dropped": self._dropped}

    def take_missing(self, *, at_end: bool) -> list[str]:
        """The keys of `env.log_info` that have not come, once that is worth saying."""
        if not at_end and self._episodes < PATIENCE_EPISODES:
            return []
        missing, self._missing = self._missing, []
        return missing

    def take(self) -> dict[str, Any]:
        episodes = self._totals["episodes"]
        line = {
            "episodes": episodes,
            "episode_return": self._totals["return_sum"] / episodes if episodes else None,
            "episode_length": self._totals["length_sum"] / episodes if episodes else None,
            **self.latest,
            **{name: total / count for name, (total, count) in self._sums.items()},
        }
        self._totals, self._sums, self.latest, self.policy_lag = Counter(), {}, {}, 0
        return line


class ProgressTrend:
    """The return over the whole launch, and the pace over the last half minute."""

    def __init__(self) -> None:
        self._returns: list[float] = []
        self._stride, self._seen = 1, 0
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=30)
        self._moved_at: float | None = None

    def add(self, now: float, steps: int, updates: int, mean_return: float | None) -> None:
        if not self._marks or self._marks[-1][1:] != (steps, updates):
            self._moved_at = now
        self._marks.append((now, steps, updates))
        if mean_return is not None:
            self._seen += 1
            if self._seen % self._stride == 0:
                self._returns.append(mean_return)
            if len(self._returns) >= HISTORY:
                self._returns, self._stride = self._returns[1::2], 2 * self._stride

    def excuse(self) -> None:
        """Start the pace afresh: the learner is starting, compiling or saving."""
        self._marks.clear()

    def figures(self, total_steps: int, num_envs: int) -> dict[str, Any]:
        seconds, steps, updates = (
            b - a for a, b in zip(self._marks[0], self._marks[-1], strict=True)
        )
        now, done, _ = self._marks[-1]
        return {
            "seconds_left": max(0, total_steps - done) * seconds / steps if steps > 0 else None,
            "update_ratio": updates * num_envs / steps if steps > 0 else None,
            "seconds_without_progress": round(now - (self._moved_at or now), 1),
            "return_history": [float(f"{value:.5g}") for value in self._returns],
        }
