"""A benchmark's results as a table on the console and a JSON file."""

import argparse
import json
import platform
from importlib import metadata
from pathlib import Path

from slipring.ipc.linux import processor_identity, usable_cores

RESULTS = Path(__file__).parent / "results"


def parser(name: str, description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    result.add_argument("--out", type=Path, default=RESULTS / f"{name}.json", help="the JSON file")
    return result


def machine() -> dict:
    installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
    wanted = (
        "slipring",
        "torch",
        "gymnasium",
        "mujoco",
        "stable-baselines3",
        "sbx-rl",
        "jax",
        "torchrl",
    )
    return {
        "processor": processor_identity(),
        "cores": usable_cores(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in wanted if name in installed},
    }


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def report(rows: list[dict], out: Path, **details: object) -> None:
    """Print `rows` as a Markdown table, and save them with `details` and the machine."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in table) for i in range(len(columns))]
    table.insert(1, ["-" * width for width in widths])
    for line in table:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"machine": machine(), "rows": rows, **details}, indent=1))
    print(f"Saved to {out}")
