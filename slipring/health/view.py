"""A run's health as one screen."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slipring.health.bottleneck import ADVICE
from slipring.health.text import figure, printable, score_words

Entry = Mapping[str, Any]

_BARS = "▁▂▃▄▅▆▇█"
_GOOD = ("running", "completed", "done", "ended")
_BAD = ("restarting", "failed", "dead", "stalled", "lost", "silent")
# The lines around the table of processes.
_OTHER_LINES = 13


def render(health: Entry, width: int, height: int | None = None) -> RenderableType:
    """The live view of a run's `health`.

    Any key of `health` may be missing. With `height`, collectors fold together to fit it.
    """
    status = health.get("status", "running")
    title = Text(printable(health.get("title", "")), "bold", no_wrap=True, overflow="ellipsis")
    heading = Table.grid(expand=True, padding=(0, 1))
    heading.add_column(ratio=1)
    heading.add_row(title, _state(status))
    room = None if height is None else max(1, height - _OTHER_LINES)
    parts = [heading, _progress(health, status), _returns(health, width), Text()]
    parts += [_processes(_fold(health["processes"], room), width), Text(), _flow(health)]
    limit = health.get("bottleneck", "none")
    if health.get("error"):
        parts.append(Text(printable(health["error"]), "red"))
    elif status == "running" and limit != "none":
        parts.append(Text.assemble((f"Bottleneck: {limit}. ", "bold yellow"), ADVICE[limit]))
    return Group(*parts)


def _state(state: str) -> Text:
    return Text(
        printable(state), "green" if state in _GOOD else "red" if state in _BAD else "yellow"
    )


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _number(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def _progress(health: Entry, status: str) -> RenderableType:
    steps, total = (
        health.get("env_steps", 0) - health.get("rows_lost", 0),
        health.get("total_steps"),
    )
    words = (
        f"{steps:,}{f'/{total:,}' if total else ''} steps  {_clock(health.get('wall_seconds', 0))}"
    )
    if status == "running" and health.get("seconds_left") is not None:
        words += f", {_clock(health['seconds_left'])} left"
    line = Table.grid(expand=True, padding=(0, 1))
    line.add_column(ratio=1)
    line.add_row(ProgressBar(total or max(1, steps), steps), Text(words, no_wrap=True))
    return line


def sparkline(values: Sequence[float], width: int) -> str:
    count = min(width, len(values))
    if count < 1:
        return ""
    edges = [index * len(values) // count for index in range(count + 1)]
    means = [statistics.fmean(values[a:b]) for a, b in itertools.pairwise(edges)]
    low, reach = min(means), max(means) - min(means) or 1.0
    return "".join(_BARS[round((mean - low) / reach * (len(_BARS) - 1))] for mean in means)


def _returns(health: Entry, width: int) -> Text:
    words = f"{score_words(health)}  "
    if health.get("eval_return") is not None:
        words += f"evaluated {figure(health['eval_return'])}  "
    if health.get("episodes_dropped"):
        words += f"{health['episodes_dropped']:,} episodes dropped  "
    curve = sparkline(health.get("return_history", []), width - len(words))
    return Text.assemble((words, "bold"), (curve, "cyan"), no_wrap=True)


def _fold(processes: Sequence[Entry], room: int | None) -> list[Entry]:
    """In `room` rows: collectors in trouble keep their own, and the last row sums up the rest."""
    collectors = [entry for entry in processes if entry["role"] == "collector"]
    others = [entry for entry in processes if entry["role"] != "collector"]
    if room is None or len(processes) <= room or len(collectors) < 2:
        return [*others, *collectors]
    collectors.sort(key=lambda entry: (entry["state"] == "running", -entry["restarts"]))
    shown = max(0, room - len(others) - 1)
    rest = collectors[shown:]
    reasons = {reason for entry in rest for reason in entry["waits"]}
    summed = ("restarts", "cpu_percent", "rss_bytes", "steps_per_second")
    folded = {
        **rest[0],
        **{key: sum(entry.get(key, 0) for entry in rest) for key in summed},
        "name": f"{len(rest)} {'more' if shown else 'collectors'}",
        "node": rest[0].get("node") if len({e.get("node") for e in rest}) == 1 else "several",
        "waits": {r: statistics.fmean(e["waits"].get(r, 0) for e in rest) for r in reasons},
    }
    return [*others, *collectors[:shown], folded]


def _processes(entries: Sequence[Entry], width: int) -> Table:
    nodes = len({entry.get("node") for entry in entries}) > 1
    table = Table(box=None, pad_edge=False, padding=(0, 1 if nodes and width < 100 else 2, 0, 0))
    table.add_column("process", no_wrap=True)
    if nodes:
        table.add_column("node", no_wrap=True, max_width=12 if width < 100 else 40)
    table.add_column("state", no_wrap=True)
    for name in ("rate", "CPU", "MiB", "restarts"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("waits for", overflow="ellipsis")
    for entry in entries:
        if entry["state"] in ("ended", "lost", "silent"):
            # Its last figures would pass for present ones.
            entry = {k: v for k, v in entry.items() if "_per_second" not in k} | {"waits": {}}
        units = [u for u in ("updates", "steps", "rows") if f"{u}_per_second" in entry]
        rate = f"{entry[f'{units[0]}_per_second']:,.0f} {units[0]}/s" if units else ""
        waits = sorted(entry["waits"].items(), key=lambda pair: -pair[1])
        waits = [pair for pair in waits if pair[1] >= 0.005][: 1 if width < 100 else 3]
        table.add_row(
            Text(printable(entry["name"])),
            *[Text(printable(entry.get("node", "")))] * nodes,
            _state(entry["state"]),
            rate,
            f"{entry['cpu_percent']:.0f}%",
            f"{entry['rss_bytes'] / 2**20:,.0f}",
            Text(str(entry["restarts"]), "red" if entry["restarts"] else ""),
            Text(printable(", ".join(f"{r} {share:.0%}" for r, share in waits)), no_wrap=True),
        )
    return table


def _flow(health: Entry) -> Text:
    def fill(used: str, slots: str) -> str:
        counts = [sum(entry.get(key, 0) for entry in health["processes"]) for key in (used, slots)]
        return "{}/{}".format(*counts)

    def served(key: str, digits: int) -> str:
        found = [entry[key] for entry in health["processes"] if entry.get(key) is not None]
        return _number(statistics.fmean(found) if found else None, digits)

    return Text(
        f"slots in use: inference {fill('requests_in_flight', 'inference_slots')}, "
        f"ingress {fill('ingress_slots_filled', 'ingress_slots')}\n"
        f"inference: {served('mean_batch_rows', 1)} rows a batch, "
        f"p50 {served('latency_p50_ms', 2)} ms, p99 {served('latency_p99_ms', 2)} ms\n"
        f"policy lag {_number(health.get('policy_lag'))} updates; "
        f"{_number(health.get('update_ratio'), 2)} updates a step, "
        f"of {_number(health.get('updates_per_step'))} asked for"
    )
