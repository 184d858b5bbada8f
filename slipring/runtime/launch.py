"""From a config to a finished run."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from typing import Any

from slipring.configs import Config
from slipring.configs.loader import Overrides, Source, blame
from slipring.envs.seeds import GlobalGenerators
from slipring.ipc.process_tree import ProcessTree
from slipring.runtime import describe, topology
from slipring.runtime.budget import Budget
from slipring.runtime.env_parameters import EnvParameters
from slipring.runtime.jobs import Jobs, Machine
from slipring.runtime.outcome import Outcome
from slipring.runtime.plan import Plan, make_plan
from slipring.runtime.reporter import Reporter
from slipring.runtime.serial import run_serially
from slipring.runtime.supervisor import Supervisor
from slipring.storage import stored_env
from slipring.storage.initial_weights import initial_weights
from slipring.storage.resume import check_fits, resumed_checkpoint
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
    """Run to any end on this thread, and return the summary."""
    return Launch(config, resume=resume).run()


class Launch:
    """One launch of a run: checked and allocated when it is made, and then `run` once.

    In the `background` it leaves signals and the terminal's live view to others.
    """

    def __init__(
        self,
        config: Config,
        *,
        resume: bool,
        background: bool = False,
        on_line: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> None:
        """`on_line` gets each line of metrics."""
        began, self.outcome = time.monotonic(), Outcome()
        with contextlib.ExitStack() as stack:
            # Before any mark, since it serves the whole process.
            resource_tracker.ensure_running()
            self._tree = stack.enter_context(contextlib.closing(ProcessTree()))
            resumed = resumed_checkpoint(config, resume=resume)
            with self._tree.adopting_children(), _keeping_generators():
                self._plan = plan = make_plan(config, resumed)
            (budget := Budget(plan)).check()
            files = stored_env.files_of(plan.source)
            notices = _notices(plan, new=resumed is None)
            processes = plan.topology.local_collectors + len(plan.topology.learner_devices) + 2
            stack.enter_context(topology.open_files_for(processes))
            if not background:
                stack.enter_context(self.outcome.catching_signals())
            run_dir = RunDirectory(config, resume=resume)
            self.run_dir = stack.enter_context(contextlib.closing(run_dir))
            check_fits(plan.learner.stored, run_dir.path)
            self._channels = channels = stack.enter_context(contextlib.closing(plan.allocate()))
            steps = resumed.progress.steps if resumed else 0
            self.parameters = EnvParameters(plan.source, channels.parameters, run_dir, steps)
            stack.callback(self.parameters.close)
            run_dir.begin(describe.as_json(plan, budget), files)
            self._reporter = Reporter(
                run_dir,
                channels,
                plan.config,
                describe.headline(plan),
                began,
                self.parameters,
                on_line=on_line,
                live=not background,
            )
            for text in notices:
                self._reporter.notice(text)
            self._held = stack.pop_all()

    def run(self, on_started: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Train to any end, and return the summary. `on_started` hears that the processes exist."""
        reporter, outcome, run_dir = self._reporter, self.outcome, self.run_dir
        jobs = Jobs(
            self._plan, self._channels, Machine(launch=run_dir.launch, run_dir=run_dir.path)
        )
        parts = self._plan, self._channels, jobs, reporter, outcome, self._tree
        with self._held:
            try:
                if self._plan.config.training.mode == "serial":
                    with _keeping_generators():
                        run_serially(*parts)
                else:
                    Supervisor(*parts).run(on_started)
            except KeyboardInterrupt:
                reporter.notice("Stopped at once; the last checkpoint stands.")
            except BaseException as error:
                outcome.fail(f"the supervisor raised {error!r}")
                raise
            finally:
                summary = reporter.finish(outcome)
        return summary


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """Environments that are built in this process may seed the global generators."""
    generators = GlobalGenerators()
    try:
        yield
    finally:
        generators.restore()


def _notices(plan: Plan, *, new: bool) -> list[str]:
    """What a launch says first. What a `new` run starts with is read now, to fail as a config."""
    notices, learner = [describe.headline(plan)], plan.learner
    if plan.config.training.compile == "auto" and not learner.compile:
        notices.append("No C++ compiler was found. With one, updates are about twice as fast.")
    for name in plan.source.ignored:
        notices.append(f"Observation {name!r} is not an array, so no network reads it.")
    if new and learner.init_from:
        initial_weights(learner.init_from, plan.algorithm, notices.append)
    if new and learner.initial_replay:
        learner.initial_replay.rows()
    return notices
