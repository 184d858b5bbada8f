"""`launch-runtime`: train from a config."""

import argparse
import gc
import os
import signal
import sys
import textwrap
from collections.abc import Sequence

from slipring.configs.preset_files import preset_names
from slipring.version import __version__


def _parser() -> argparse.ArgumentParser:
    presets = textwrap.fill(", ".join(preset_names()), 78, break_on_hyphens=False)
    parser = argparse.ArgumentParser(
        prog="launch-runtime",
        description="Train an agent with collector, inference and learner processes.",
        epilog=f"presets:\n{textwrap.indent(presets, '  ')}\n\n"
        "exit codes:\n  0 finished, 1 failed, 2 bad config or usage, 128 + signal interrupted",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE_OR_PRESET",
        help="a YAML file, a preset, or a run directory for that run's config",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example training.seed=3"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the plan and its memory and disk budget, and exit",
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue training.run_dir, or start it if it is new"
    )
    parser.add_argument("--version", action="version", version=f"slipring {__version__}")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    # So that `module:function` finds a file in the working folder. Last, so it shadows nothing.
    sys.path.append(os.getcwd())
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(arguments: argparse.Namespace) -> int:
    # Imported late, so that `--help` and a bad config are answered before torch loads.
    from slipring.configs import ConfigError
    from slipring.configs.loader import blame
    from slipring.health.text import printable
    from slipring.runtime import spares
    from slipring.storage.run_config import load_run_config

    try:
        with blame(arguments.config, arguments.overrides):
            config = load_run_config(arguments.config, arguments.overrides, resume=arguments.resume)
            # A stored environment or a caller may have loaded it, and started threads or a GPU.
            forks = "torch" not in sys.modules and config.training.mode != "serial"
            os.environ.update(spares.openmp_variables() if forks else {})
            # Collecting garbage among torch's objects would slow its import, and the exit.
            gc.disable()
            from slipring.runtime import budget, describe, launch, plan
            from slipring.storage import resume

            gc.freeze()
            gc.enable()
            if arguments.dry_run:
                resumed = resume.resumed_checkpoint(config, resume=arguments.resume)
                needs = budget.Budget(planned := plan.make_plan(config, resumed))
                print(printable(describe.as_text(planned, needs)))
                needs.check()
                return 0
            with spares.forked(2 if forks else 0):
                summary = launch.train(config, resume=arguments.resume)
    except ConfigError as error:
        print(printable(f"launch-runtime: {error}"), file=sys.stderr)
        return 2
    if summary["error"]:
        return 1
    return 128 + int(summary["signal"]) if summary["signal"] else 0


if __name__ == "__main__":
    sys.exit(main())
