"""What the runtime needs from an algorithm."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import slipring.algorithms.reward_normalizer as reward_normalizer
from slipring.algorithms.adam import gradient_limit
from slipring.algorithms.recurrence import CARRY, SERIAL, recall
from slipring.configs import AlgoConfig
from slipring.data.fields import RowField
from slipring.data.layout import ObservationLayout
from slipring.data.observations import Remembered
from slipring.data.tensors import Tensors
from slipring.policies.actions import ActionSpec
from slipring.policies.memory import RecurrentLayer
from slipring.policies.network import Network
from slipring.policies.spec import Answer

# A `TransitionBatch` whose observations have every leaf, in the form of `network_input`.
Batch = Any
# A hyperparameter of this name follows the environment steps since `learning_starts`.
STEPS_TRAINED = "steps_trained"


class Update(NamedTuple):
    """The result of one update: new tensors, metrics, and each row's TD error."""

    # The tensors of the state that change.
    changed: Tensors
    # Scalars, by any of the names in `Algorithm.metrics`.
    metrics: Tensors
    # How wrong each row's value was, `[B]`. Prioritised replay needs it.
    errors: Tensor | None = None


UpdateFunction = Callable[[Tensors, Batch, Tensor], Update]


class Algorithm(abc.ABC):
    """An RL algorithm: its networks, and pure functions that act and update.

    It holds no tensors. All state is passed in by name, and belongs to the learner.
    """

    # Whether it takes a Discrete action space, or a Box.
    discrete: ClassVar[bool] = False
    # What the replay stores: standard `TransitionBatch` fields by name, and any of its own.
    fields: tuple[str | RowField, ...] = (
        "state",
        "next_state",
        "action",
        "reward",
        "done",
        "truncated",
        "time_diff",
    )
    # The names of the scalars that updates report.
    metrics: tuple[str, ...] = ()
    # Standard normal values that an update takes for each row.
    update_noise = 0
    # Those that `act` takes: new ones in every step, and then ones that last for an episode.
    act_noise = 0
    episode_noise = 0
    # How many float32 values `act` carries from step to step. Each episode starts with zeros.
    carry_size = 0
    # The first is the one that acts.
    networks: Sequence[Network] = ()
    # The layer of `algo.memory`, once `use_memory` has made it.
    recurrent: RecurrentLayer | None = None

    def __init__(
        self, config: AlgoConfig, layout: ObservationLayout, actions: ActionSpec, dtype: torch.dtype
    ) -> None:
        """Updates multiply in `dtype`. Acting is in float32, so every host of a policy agrees."""
        self.config, self.layout, self.actions, self.dtype = config, layout, actions, dtype

    @classmethod
    def accepts(cls, actions: ActionSpec) -> bool:
        """Whether it can act in this space. By default: one bounded part, as `discrete` says."""
        (part, *others), count = actions.parts, actions.count
        return not (others or actions.members) and part.bounded and cls.discrete == bool(count)

    def use_memory(self) -> None:
        """Take up `algo.memory`, if it is set. Updates must then `recall` their batch."""
        if self.config.memory:
            self.recurrent = RecurrentLayer(self.config, self.layout)
            self.carry_size = self.recurrent.carry_size
            self.fields += tuple(field for field in (SERIAL, CARRY) if field not in self.fields)

    def use_reward_normalizer(self) -> None:
        """Take up `algo.normalize_rewards`, if it is set. Updates must then use `scaled`."""
        if self.config.normalize_rewards:
            self.fields += (reward_normalizer.RUNNING_RETURN,)

    @property
    def _normalizes_rewards(self) -> bool:
        return reward_normalizer.RUNNING_RETURN in self.fields

    def scaled(self, state: Mapping[str, Tensor], rewards: Tensor) -> Tensor:
        """Rewards or returns in the units of its values."""
        return rewards * reward_normalizer.factor(state) if self._normalizes_rewards else rewards

    @property
    def burn_in(self) -> int:
        """The rows at the start of each sequence of a batch that only warm the memory up."""
        return self.config.burn_in

    def recall(self, weights: Mapping[str, Tensor], batch: Batch) -> Batch:
        """The rows to train on, with observations that hold the memory, if there is one."""
        if self.recurrent is None or isinstance(batch.state, Remembered):
            return batch
        return recall(self.recurrent, weights, batch, self.config.sequence_length, self.burn_in)

    def every_network(self) -> list[Network]:
        """Its `networks`, and any recurrent layer."""
        return [*self.networks, *filter(None, [self.recurrent])]

    @abc.abstractmethod
    def initial_state(self, generator: torch.Generator) -> Tensors:
        """Everything that updates change and checkpoints keep, on the CPU."""

    @abc.abstractmethod
    def update(self, state: Tensors, batch: Batch, noise: Tensor) -> Update:
        """Mutates nothing, and reads no value on the host."""

    @abc.abstractmethod
    def act(
        self, weights: Mapping[str, Tensor], observations: Tensor, noise: Tensor | None
    ) -> Tensor | Answer:
        """`[B, d]` actions for the actor's raw observations. Without noise, deterministic ones.

        The keywords `unavailable` and `candidates` come where the environment has them, and `carry`
        with a `carry_size`.
        """

    @property
    def cycle(self) -> tuple[UpdateFunction, ...]:
        """The functions that make the updates, in turn."""
        return (self.update,)

    def delayed(self, other: UpdateFunction, auto: int) -> tuple[UpdateFunction, ...]:
        """A cycle of `algo.actor_interval` updates: `other`, and last of all `update`."""
        interval = self.config.actor_interval
        return (*[other] * ((auto if isinstance(interval, str) else interval) - 1), self.update)

    def counters(self) -> Tensors:
        """The first values of what `advance` changes, apart from the networks' own."""
        rewards = reward_normalizer.initial() if self._normalizes_rewards else {}
        return {"step": torch.tensor(0)} | rewards

    def advance(self, state: Tensors, batch: Batch) -> Tensors:
        """What every update changes first: the count in `step`, and the normalisers."""
        changed = {"step": state["step"] + 1}
        if self._normalizes_rewards:
            returns = batch.extras[reward_normalizer.RUNNING_RETURN.name]
            changed |= reward_normalizer.observe(state, returns, batch.reward, changed["step"])
        for network in self.every_network():
            changed |= network.observe(state, batch.state, changed["step"])
        return changed

    def hyperparameters(self) -> dict[str, float]:
        """Numbers that updates find as tensors in their state: changing one needs no compile."""
        config, names = self.config, ("learning_rate", "gamma", "tau")
        return {name: getattr(config, name) for name in names} | {
            "critic_learning_rate": config.critic_learning_rate or config.learning_rate,
            "max_grad_norm": gradient_limit(config),
        }

    def policy_weights(self, state: Mapping[str, Tensor]) -> Tensors:
        """The float32 tensors of `state` that `act` reads."""
        return self.networks[0].own(state) | (self.recurrent.own(state) if self.recurrent else {})

    def memory(self, batch_size: int) -> int:
        """About how many bytes the state and one update take."""
        # Each weight has a gradient, two moments, a new value and perhaps a target.
        return sum(4 * (6 * net.size + 4 * batch_size * net.units) for net in self.every_network())

    def work(self, batch_size: int) -> int:
        """About how many multiplications one update takes."""
        # Forwards on both states, and backwards for the inputs and for the weights, at the least.
        return 5 * batch_size * sum(network.work for network in self.every_network())


def row_mean(values: Tensor, batch: Batch) -> Tensor:
    """The mean over the last axis, which is the rows, by their weights if they have any."""
    return (values if batch.weight is None else values * batch.weight).mean(-1)


def as_uniform(normal: Tensor) -> Tensor:
    """Standard normal noise as uniform noise in [0, 1]."""
    return torch.special.ndtr(normal)


def discount(state: Mapping[str, Tensor], batch: Batch) -> Tensor:
    """The factor on the next state's value in each row's TD target, `[B]`."""
    return torch.where(batch.done, 0.0, state["gamma"] ** batch.time_diff)
