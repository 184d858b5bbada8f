"""A run's metrics for Prometheus: counters as totals, and all in seconds, bytes and ratios."""

from collections.abc import Iterator
from typing import Any

from slipring.health.loggers import Line, numbers

_COUNTERS = (
    "env_steps",
    "updates",
    "updates_skipped",
    "rows_ingested",
    "rows_relabelled",
    "rows_skipped",
    "rows_lost",
    "episodes_dropped",
    "restarts",
    "wall_seconds",
)
# The run's gauges, by their names in the metrics.
_GAUGES = {
    "mean_return": "mean_return",
    "mean_reward": "mean_reward",
    "success_rate": "success_ratio",
    "eval_return": "eval_return",
    "eval_success_rate": "eval_success_ratio",
    "policy_lag": "policy_lag_updates",
}
# A process's figures that are not in base units, with their names and factors in those.
_CONVERTED = {
    "cpu_percent": ("cpu_ratio", 0.01),
    "rss_bytes": ("resident_memory_bytes", 1),
    "heartbeat_age_s": ("heartbeat_age_seconds", 1),
    "running_since": ("start_time_seconds", 1),
    "latency_p50_ms": ("latency_p50_seconds", 0.001),
    "latency_p99_ms": ("latency_p99_seconds", 0.001),
}


class Prometheus:
    """The server of a run's Prometheus metrics.

    Names from environments and algorithms appear only as label values.
    """

    def __init__(self, host: str, port: int) -> None:
        from prometheus_client import CollectorRegistry, start_http_server

        self._figures: dict[str, float] = {}
        self._processes: list[dict[str, Any]] = []
        registry = CollectorRegistry()
        registry.register(self)
        self._server, _ = start_http_server(port, host, registry)

    def write(self, line: Line, processes: list[dict[str, Any]]) -> None:
        figures = self._figures | numbers(line)
        # A learner that restarts goes back to its checkpoint, and a counter must not.
        for name in self._figures.keys() & _COUNTERS:
            figures[name] = max(figures[name], self._figures[name])
        self._figures, self._processes = figures, processes

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[str, Any] = {}

        def add(name: str, value: float, labels: dict[str, str], *, counts: bool = False) -> None:
            kind = CounterMetricFamily if counts else GaugeMetricFamily
            words = f"Slipring's {name.replace('_', ' ')}"
            family = families.setdefault(name, kind(f"slipring_{name}", words, labels=[*labels]))
            family.add_metric([*labels.values()], value)

        for name, value in self._figures.items():
            if name in _COUNTERS or name in _GAUGES:
                add(_GAUGES.get(name, name), value, {}, counts=name in _COUNTERS)
            else:
                add("metric", value, {"name": name})
        for entry in self._processes:
            labels = {"process": entry["name"], "role": entry["role"], "node": entry["node"]}
            for reason, share in entry["waits"].items():
                add("process_wait_ratio", share, labels | {"reason": reason})
            for name, value in numbers(entry).items():
                known_as, factor = _CONVERTED.get(name, (name, 1))
                add(f"process_{known_as}", value * factor, labels, counts=name == "restarts")
        yield from families.values()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
