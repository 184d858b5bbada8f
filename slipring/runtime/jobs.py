"""A plan cut into the parts that each worker needs."""

import dataclasses
import pkgutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slipring.collectors.collector import Collector
from slipring.collectors.group import CollectorPlan
from slipring.envs.groups.checked import BadStepsError
from slipring.envs.groups.protocol import ProtocolError
from slipring.envs.scoring import envs_for
from slipring.envs.seeds import Seeds, pair
from slipring.health.trace import SUFFIX
from slipring.inference.acting import PolicyPlan
from slipring.inference.evaluator import Evaluator, EvaluatorPlan
from slipring.inference.server import InferenceServer, ServerPlan
from slipring.ipc.arena import SharingError
from slipring.ipc.channels import Channels
from slipring.ipc.linux import Doorbell
from slipring.ipc.pacing import Pacing
from slipring.learner.learner import LearnerPlan
from slipring.learner.updater import UpdaterPlan
from slipring.learner.worker import FATAL, LearnerWorker, TrainerPlan, follow
from slipring.runtime.plan import Plan
from slipring.runtime.worker import Builder, Job

# What a new collector would only meet again.
ENV_FAULTS = (BadStepsError, ProtocolError)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where in a run a machine's collectors are. The default is the launcher's own machine."""

    prefix: str = ""
    first_env: int = 0
    # Which life of a node this is; None for the launcher's machine.
    life: int | None = None


class Jobs:
    def __init__(
        self,
        plan: Plan,
        channels: Channels,
        run_dir: Path,
        launch: int,
        site: Machine | None = None,
    ) -> None:
        self._plan, self._channels, self._run_dir, self._launch = plan, channels, run_dir, launch
        self._site, self._token = site or Machine(), uuid.uuid4().hex
        self._reproducible = plan.config.training.mode != "async"
        self._policy = PolicyPlan(act=plan.algorithm.act, shapes=plan.policy_shapes)
        algo = plan.config.algo
        self._pacing = Pacing(
            num_envs=algo.num_envs,
            updates_per_step=plan.settings.updates_per_step,
            learning_starts=algo.learning_starts,
            total_steps=plan.config.training.total_steps,
        )

    def _among_logs(self, name: str) -> Path | None:
        """A node keeps no files."""
        return self._run_dir / "logs" / name if self._site.life is None else None

    def _job(
        self,
        name: str,
        role: str,
        worker: Callable[..., Any],
        part: Any,
        bell: Doorbell,
        threads: int = 1,
        fatal: tuple[type[BaseException], ...] = (SharingError,),
    ) -> Job:
        name = self._site.prefix + name
        return Job(
            name=name,
            role=role,
            build=Builder(worker, part, self._channels),
            bell=bell,
            trace=self._among_logs(f"{name}{SUFFIX}") if self._plan.config.training.trace else None,
            threads=threads,
            fatal=fatal,
        )

    def collector(self, index: int, epoch: int) -> Job:
        plan, algo, site = self._plan, self._plan.config.algo, self._site
        name, placement = f"collector-{index}", plan.placement
        life = epoch if site.life is None else pair(site.life, epoch)
        seed = plan.config.training.seed
        part = CollectorPlan(
            index=index,
            name=site.prefix + name,
            first_env=site.first_env,
            source=plan.source,
            device="cpu" if placement.env_device == "cpu" else placement.ring_device,
            schema=plan.schema,
            requests=plan.requests,
            n_step=algo.n_step,
            gamma=algo.gamma,
            head_probability=algo.head_probability,
            metrics_interval=plan.settings.collector_metrics_interval,
            reproducible=self._reproducible,
            seeds=Seeds(seed=seed, launch=self._launch, epoch=life, num_envs=algo.num_envs),
            evidence=self._among_logs(f"{name}-bad-step-{self._launch}-{epoch}.npz"),
        )
        bell, fatal = self._channels.collector_bells[index], (SharingError, *ENV_FAULTS)
        return self._job(name, "collector", Collector, part, bell, fatal=fatal)

    def collector_alone(self, index: int, epoch: int) -> list[list[Job]]:
        return [[self.collector(index, epoch)]]

    def server(self) -> Job:
        device = self._plan.placement.server_device
        part = ServerPlan(
            policy=self._policy,
            requests=self._plan.requests,
            device=device,
            capture=self._plan.compile and device != "cpu",
            batch_across_slots=not self._reproducible,
        )
        bell = self._channels.server_bell
        return self._job("inference", "inference", InferenceServer, part, bell)

    def trainer_plan(self, epoch: int = 0) -> TrainerPlan:
        plan, training = self._plan, self._plan.config.training
        device = plan.placement.learner_device
        return TrainerPlan(
            learner=LearnerPlan(
                algorithm=plan.algorithm,
                pacing=self._pacing,
                device=device,
                stop_at_return=training.stop_at_return,
                lockstep=self._reproducible,
                own_process=training.mode != "serial",
            ),
            updater=UpdaterPlan(
                algorithm=plan.algorithm,
                schema=plan.schema,
                batch_size=plan.settings.batch_size,
                frame_reach=plan.frame_reach,
                device=device,
                seed=training.seed,
                guarded=device != "cpu",
                deterministic=self._reproducible and device != "cpu",
                must_compile=training.compile is True,
            ),
            num_learners=training.num_learners,
            meeting=self._run_dir / "logs" / f".learners-{self._token}-{epoch}",
            initial_replay=plan.initial_replay,
            compile=plan.compile,
            run_dir=self._run_dir,
            checkpoint_interval_s=training.checkpoint_interval_s,
            stored=plan.stored(),
        )

    def learner(self, epoch: int = 0) -> Job:
        part, bell = self.trainer_plan(epoch), self._channels.learner_bell
        threads = self._plan.learner_threads
        return self._job(
            "learner", "learner", LearnerWorker, part, bell, threads=threads, fatal=FATAL
        )

    def followers(self, epoch: int) -> list[Job]:
        part, jobs = self.trainer_plan(epoch), []
        for rank, device in list(enumerate(self._plan.learner_devices))[1:]:
            own = dataclasses.replace(
                part, updater=dataclasses.replace(part.updater, device=device)
            )
            bell, threads = self._channels.learner_bell, self._plan.learner_threads
            jobs.append(
                self._job(f"learner-{rank}", "learner", follow, (own, rank), bell, threads=threads)
            )
        return jobs

    def evaluator(self) -> Job:
        plan, training = self._plan, self._plan.config.training
        assert training.eval_interval is not None
        part = EvaluatorPlan(
            policy=self._policy,
            source=plan.source,
            pacing=self._pacing,
            interval=training.eval_interval,
            episodes=training.eval_episodes,
            envs=envs_for(training.eval_episodes, plan.envs_per_process),
            max_steps=training.eval_max_steps,
            seed=training.seed,
            run_dir=self._run_dir,
            stored=plan.stored(),
        )
        return self._job("evaluator", "evaluator", Evaluator, part, self._channels.evaluator_bell)

    def relay(self, epoch: int) -> Job:
        # By name, so that nothing but a run on a cluster imports Ray.
        module = pkgutil.resolve_name("slipring.runtime.cluster.relay")
        part = module.RelayPlan(plan=self._plan, launch=self._launch, epoch=epoch)
        bell = self._channels.collector_bells[0]
        return self._job("relay", "relay", module.Relay, part, bell, fatal=(module.NodeError,))
