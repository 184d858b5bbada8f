"""From a config to a finished run."""

import contextlib
import signal
import time
from collections.abc import Sequence
from typing import Any

from slipring.configs import Config
from slipring.configs.loader import Source, blame, load_config
from slipring.runtime import checkpoints, describe
from slipring.runtime.jobs import Jobs
from slipring.runtime.monitor import Monitor
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import make_plan
from slipring.runtime.resume import check_fits
from slipring.runtime.run_directory import RunDirectory
from slipring.runtime.serial import SerialRun
from slipring.runtime.supervisor import Supervisor


class RunFailed(RuntimeError):  # noqa: N818
    """The run ended with status `failed`. `summary` is what `summary.json` holds."""

    def __init__(self, summary: dict[str, Any]) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        return str(self.summary["error"])


def launch(
    config: Source, overrides: Sequence[str] = (), *, resume: bool = False
) -> dict[str, Any]:
    """Train, and return the summary.

    `config` is a preset's name, a path, a `Config` or a mapping; `overrides` are `key=value`
    strings. Raises `ConfigError` before anything starts, and `RunFailed` if training fails. A
    signal first saves the run and then has its usual effect, so Ctrl-C ends a sweep too.
    """
    with blame(config, overrides):
        summary = train(load_config(config, overrides), resume=resume)
    if summary["signal"]:
        signal.raise_signal(summary["signal"])
    if summary["error"]:
        raise RunFailed(summary)
    return summary


def train(config: Config, *, resume: bool) -> dict[str, Any]:
    """Run to any end, and return the summary."""
    began = time.monotonic()
    plan = make_plan(config)
    outcome = Outcome()
    with contextlib.ExitStack() as stack:
        stack.enter_context(outcome.catching_signals())
        run_dir = stack.enter_context(contextlib.closing(RunDirectory(config, resume=resume)))
        check_fits(plan, run_dir.path)
        if plan.initial_replay and not checkpoints.folders(run_dir.path):
            # Now, so that rows which do not fit are a config error.
            plan.initial_replay.rows()
        channels = stack.enter_context(contextlib.closing(plan.allocate()))
        run_dir.begin(describe.as_json(plan))
        monitor = Monitor(run_dir, channels, plan.config, describe.headline(plan), began)
        monitor.notice(describe.headline(plan))
        if config.training.compile == "auto" and not plan.compile:
            monitor.notice("No C++ compiler was found. With one, updates are about twice as fast.")
        jobs = Jobs(plan, channels, run_dir.path, run_dir.launch)
        host = SerialRun if config.training.mode == "serial" else Supervisor
        try:
            host(plan, channels, jobs, monitor, outcome).run()
        except KeyboardInterrupt:
            monitor.notice("Stopped at once; the last checkpoint stands.")
        except BaseException as error:
            outcome.fail(f"the supervisor raised {error!r}")
            raise
        finally:
            summary = monitor.finish(outcome)
    return summary
