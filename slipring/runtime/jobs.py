"""A plan cut into the parts that each worker needs."""

from functools import partial
from pathlib import Path

from slipring.collectors.collector import Collector, CollectorPlan
from slipring.collectors.seeds import Seeds
from slipring.inference.server import InferenceServer, ServerPlan
from slipring.ipc.channels import Channels
from slipring.learner.learner import LearnerPlan
from slipring.learner.pacing import Pacing
from slipring.runtime.plan import Plan
from slipring.runtime.trainer import FATAL, Trainer, TrainerPlan
from slipring.runtime.worker import Job


class Jobs:
    def __init__(self, plan: Plan, channels: Channels, run_dir: Path, launch: int) -> None:
        self._plan, self._channels, self._run_dir, self._launch = plan, channels, run_dir, launch
        self._reproducible = plan.config.training.mode != "async"

    def collector(self, index: int, epoch: int) -> Job:
        plan, algo, name = self._plan, self._plan.config.algo, f"collector-{index}"
        seed = plan.config.training.seed
        part = CollectorPlan(
            index=index,
            name=name,
            source=plan.source,
            schema=plan.schema,
            n_step=algo.n_step,
            gamma=algo.gamma,
            metrics_interval=plan.settings.collector_metrics_interval,
            seeds=Seeds(seed=seed, launch=self._launch, epoch=epoch, num_envs=algo.num_envs),
            evidence=self._run_dir / "logs" / f"{name}-bad-step-{self._launch}-{epoch}.npz",
        )
        return Job(
            name=name,
            role="collector",
            build=partial(Collector, part, self._channels),
            bell=self._channels.collector_bells[index],
            threads=1,
        )

    def server(self) -> Job:
        plan, layout = self._plan, self._plan.schema.layout
        part = ServerPlan(
            act=plan.algorithm.act,
            shapes=plan.policy_shapes,
            observation_size=layout.width(layout.actor),
            device=plan.placement.server_device,
            batch_across_slots=not self._reproducible,
        )
        return Job(
            name="inference",
            role="inference",
            build=partial(InferenceServer, part, self._channels),
            bell=self._channels.server_bell,
            threads=1,
        )

    def learner_plan(self) -> LearnerPlan:
        plan, algo, training = self._plan, self._plan.config.algo, self._plan.config.training
        return LearnerPlan(
            algorithm=plan.algorithm,
            schema=plan.schema,
            pacing=Pacing(
                num_envs=algo.num_envs,
                updates_per_step=plan.settings.updates_per_step,
                learning_starts=algo.learning_starts,
                total_steps=training.total_steps,
            ),
            batch_size=plan.settings.batch_size,
            replay_capacity=algo.replay_capacity,
            device=plan.placement.learner_device,
            seed=training.seed,
            stop_at_return=training.stop_at_return,
            lockstep=self._reproducible,
        )

    def learner(self) -> Job:
        plan, training = self._plan, self._plan.config.training
        part = TrainerPlan(
            learner=self.learner_plan(),
            compile=plan.compile,
            must_compile=training.compile is True,
            pin_rings=plan.placement.ring_pinned,
            run_dir=self._run_dir,
            checkpoint_interval_s=training.checkpoint_interval_s,
            stored=plan.stored(),
        )
        return Job(
            name="learner",
            role="learner",
            build=partial(Trainer, part, self._channels),
            bell=self._channels.learner_bell,
            threads=plan.learner_threads,
            fatal=FATAL,
        )
