"""Runs every speed benchmark, prints the tables, and draws docs/speed.png. Takes about an hour.

With --draw, only draws, from the results of the last run.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import RESULTS

NAMES = {"slipring": "Slipring", "sbx": "SBX", "sb3": "SB3", "torchrl": "TorchRL"}
TITLES = {"update-bound": "SAC, update-bound", "mixed": "SAC, mixed", "td3": "TD3", "dqn": "DQN"}


def draw(out: Path) -> None:
    rows = json.loads((RESULTS / "whole_run.json").read_text())["rows"]
    figure = Figure((10, 2.3), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, len(TITLES)), TITLES.items(), strict=True
    ):
        own = [row for row in rows if row["workload"] == workload and row["system"] in NAMES]
        colours = ["#2a6fdb" if row["system"] == "slipring" else "#a9b1bd" for row in own]
        bars = axes.barh(
            [NAMES[row["system"]] for row in own], [row["median"] for row in own], color=colours
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=title, xlabel=own[0]["figure"], xticks=[], ylim=(3.5, -0.5))
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(out, dpi=90)


if "--draw" not in sys.argv:
    names = ("whole_run", "on_policy", "collection", "width", "replay", "overheads")
    for name in (*names, "ring_round_trip"):
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
draw(Path(__file__).parent.parent / "docs" / "speed.png")
