"""From a config to a finished run."""

import contextlib
import signal
import time
from multiprocessing import resource_tracker
from typing import Any

from slipring.configs import Config
from slipring.configs.loader import Overrides, Source, blame
from slipring.envs.seeds import GlobalGenerators
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime import describe, topology
from slipring.runtime.budget import Budget
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import make_plan
from slipring.runtime.reporter import Reporter
from slipring.runtime.serial import run_serially
from slipring.runtime.supervisor import Supervisor
from slipring.storage import checkpoints, stored_env
from slipring.storage.resume import check_fits, trained_layout
from slipring.storage.run_config import load_run_config
from slipring.storage.run_directory import RunDirectory


class RunFailed(RuntimeError):  # noqa: N818
    """The run ended with status `failed`. `summary` is what `summary.json` holds."""

    def __init__(self, summary: dict[str, Any]) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        return str(self.summary["error"])


def launch(config: Source, overrides: Overrides = (), *, resume: bool = False) -> dict[str, Any]:
    """Train, and return the summary.

    `config` is a preset's name, a file, a run directory, a `Config` or a mapping; `overrides` are
    `key=value` strings, or a dict. Raises `ConfigError` before anything starts, and `RunFailed` if
    training fails. A signal first saves the run and then has its usual effect, so Ctrl-C ends a
    sweep too.
    """
    with blame(config, overrides):
        summary = train(load_run_config(config, overrides, resume=resume), resume=resume)
    if summary["signal"]:
        signal.raise_signal(summary["signal"])
    if summary["error"]:
        raise RunFailed(summary)
    return summary


def train(config: Config, *, resume: bool) -> dict[str, Any]:
    """Run to any end, and return the summary."""
    began = time.monotonic()
    outcome = Outcome()
    with contextlib.ExitStack() as stack:
        # Environments that are built in this process may seed them.
        stack.callback(GlobalGenerators().restore)
        # Before any mark, since it serves the whole process.
        resource_tracker.ensure_running()
        tree = stack.enter_context(contextlib.closing(ProcessTree()))
        with tree.adopting_children():
            plan = make_plan(config, trained_layout(config, resume=resume))
        (budget := Budget(plan)).check()
        files, serial = stored_env.files_of(plan.source), config.training.mode == "serial"
        processes = plan.topology.local_collectors + len(plan.topology.learner_devices) + 2
        stack.enter_context(topology.open_files_for(processes))
        stack.enter_context(outcome.catching_signals())
        run_dir = stack.enter_context(contextlib.closing(RunDirectory(config, resume=resume)))
        check_fits(plan.learner.stored, run_dir.path)
        if (initial := plan.learner.initial_replay) and not checkpoints.folders(run_dir.path):
            # Now, so that rows which do not fit are a config error.
            initial.rows()
        channels = stack.enter_context(contextlib.closing(plan.allocate()))
        run_dir.begin(describe.as_json(plan, budget), files)
        reporter = Reporter(run_dir, channels, plan.config, describe.headline(plan), began)
        reporter.notice(describe.headline(plan))
        if config.training.compile == "auto" and not plan.learner.compile:
            reporter.notice("No C++ compiler was found. With one, updates are about twice as fast.")
        for name in plan.source.ignored:
            reporter.notice(f"Observation {name!r} is not an array, so no network reads it.")
        jobs = Jobs(plan, channels, Machine(launch=run_dir.launch, run_dir=run_dir.path))
        try:
            if serial:
                run_serially(plan, channels, jobs, reporter, outcome, tree)
            else:
                Supervisor(plan, channels, jobs, reporter, outcome, tree).run()
        except KeyboardInterrupt:
            reporter.notice("Stopped at once; the last checkpoint stands.")
        except BaseException as error:
            outcome.fail(f"the supervisor raised {error!r}")
            raise
        finally:
            summary = reporter.finish(outcome)
    return summary
