"""`slipring`: inspect, score, export and draw runs, and check the machine."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from slipring.version import __version__


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slipring", description="Work with runs. To train one, use launch-runtime."
    )
    parser.add_argument("--version", action="version", version=f"slipring {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, runs: str | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=does, description=f"{does[0].upper()}{does[1:]}.")
        if name != "doctor":
            added.add_argument("run_dir", type=_path, nargs=runs, metavar="RUN_DIR")
        if name in ("eval", "export"):
            added.add_argument("--checkpoint", choices=("latest", "best"), default="latest")
        if name in ("status", "eval"):
            added.add_argument("--json", action="store_true", help="print JSON")
        return added

    command("status", "show a run's health; exit with 1 unless it is running or completed")
    scoring = command("eval", "score a run's policy with deterministic actions")
    scoring.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example env.kwargs.wind=2"
    )
    scoring.add_argument("--episodes", type=_count, help="default: training.eval_episodes")
    scoring.add_argument("--seed", type=_count, help="default: the run's")
    scoring.add_argument(
        "--video", type=_path, metavar="FILE", help="film one episode: .mp4 or .gif"
    )
    export = command("export", "write a run's policy as one ONNX file")
    export.add_argument(
        "--out", type=_path, metavar="FILE.onnx", help="default: RUN_DIR/policy.onnx"
    )
    export.add_argument(
        "--raw", action="store_true", help="take observations, not a component task's context"
    )
    export.add_argument("--opset", type=_count, help="default: the oldest that serves, from 13")

    plot = command("plot", "draw runs against steps and seconds, with bands over seeds", "+")
    plot.add_argument("--metric", help="a name in metrics.jsonl; default: mean_return")
    plot.add_argument(
        "--out", type=_path, default=Path("plot.png"), metavar="FILE", help=".png, .svg or .pdf"
    )
    doctor = command("doctor", "check this machine, and with --config an environment")
    doctor.add_argument("--config", metavar="FILE_OR_PRESET")
    doctor.add_argument("overrides", nargs="*", metavar="key=value")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # With subcommands, argparse leaves over any positional that follows an option.
    arguments, rest = (parser := _parser()).parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    # So that `module:function` finds a file in the working folder. Last, so it shadows nothing.
    sys.path.append(os.getcwd())
    try:
        # Imported late, so that `--help` is answered at once.
        return int(importlib.import_module("slipring.cli.commands").run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
