"""A plan's specs as jobs: workers that are yet to be built, in some process."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipring.collectors.collector import Collector
from slipring.envs.groups.checked import BadStepsError
from slipring.envs.groups.protocol import ProtocolError
from slipring.envs.seeds import pair
from slipring.health.trace import SUFFIX
from slipring.inference.evaluator import Evaluator
from slipring.inference.server import InferenceServer
from slipring.ipc.arena import SharingError
from slipring.ipc.assignment import Assignment
from slipring.ipc.channels import Channels
from slipring.ipc.linux import Doorbell
from slipring.learner.worker import FATAL, make_learner
from slipring.runtime.plan import Plan
from slipring.runtime.worker import Builder, Job

# What a new collector would only meet again.
_COLLECTOR_FATAL = (SharingError, BadStepsError, ProtocolError)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where in a run a machine's workers are: the launcher's own, or one life of a node."""

    launch: int
    # None on a node, which keeps no files.
    run_dir: Path | None = None
    # What its workers' names start with, and the number of its first environment.
    prefix: str = ""
    first_env: int = 0
    # Which life of a node this is; None for the launcher's machine.
    life: int | None = None


class Jobs:
    """The source of one machine's jobs. An `epoch` counts how often that worker was replaced."""

    def __init__(self, plan: Plan, channels: Channels, machine: Machine) -> None:
        self._plan, self._channels, self._machine = plan, channels, machine

    def collector(self, index: int, epoch: int = 0) -> Job:
        life = self.assign(f"collector-{index}", index, epoch)
        spec, bell = self._plan.collector, self._channels.collector_bells[index]
        return self.job("collector", Collector, spec, life, bell, _COLLECTOR_FATAL)

    def server(self) -> Job:
        life, bell = self.assign("inference"), self._channels.server_bell
        return self.job("inference", InferenceServer, self._plan.server, life, bell)

    def learner(self, rank: int = 0, epoch: int = 0) -> Job:
        life = self.assign(f"learner-{rank}" if rank else "learner", rank, epoch)
        spec, bell = self._plan.learner, self._channels.learner_bell
        return self.job("learner", make_learner, spec, life, bell, FATAL)

    def evaluator(self) -> Job:
        life, bell = self.assign("evaluator"), self._channels.evaluator_bell
        return self.job("evaluator", Evaluator, self._plan.evaluator, life, bell)

    def assign(self, name: str, index: int = 0, epoch: int = 0) -> Assignment:
        machine = self._machine
        return Assignment(
            name=machine.prefix + name,
            index=index,
            launch=machine.launch,
            epoch=epoch if machine.life is None else pair(machine.life, epoch),
            first_env=machine.first_env,
            run_dir=machine.run_dir,
        )

    def job(
        self,
        role: str,
        worker: Callable[..., Any],
        spec: Any,
        life: Assignment,
        bell: Doorbell,
        fatal: tuple[type[BaseException], ...] = (SharingError,),
    ) -> Job:
        """The job of `worker(spec, life, channels, report)`, which sleeps on `bell`."""
        return Job(
            name=life.name,
            role=role,
            build=Builder(worker, spec, life, self._channels),
            bell=bell,
            trace=life.among_logs(life.name + SUFFIX) if self._plan.config.training.trace else None,
            threads=self._plan.topology.learner_threads if role == "learner" else 1,
            fatal=fatal,
        )
