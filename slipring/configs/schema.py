"""Every config key, with its default and its rule."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from slipring.configs import rules
from slipring.configs.curriculum import read_curriculum
from slipring.configs.recipes import RECIPES, STANDARD, unset_values
from slipring.configs.rules import auto_or, choice, count, number, optional, several

_SAC = ("sac", "flashsac")
_ACTOR_CRITIC = (*_SAC, "td3")
_OFF_POLICY, _ON_POLICY = (*_ACTOR_CRITIC, "dqn"), ("ppo", "appo")
ALGORITHMS = (*_OFF_POLICY, *_ON_POLICY)
_WITH_CRITIC = (*_ACTOR_CRITIC, *_ON_POLICY)
# The type of a key that holds `auto` until `algo.name` is settled, and its rule's values after.
Tuned = Any
_LAYERS = several(count(1, 2**16), most=32)


def _key(default: Any, rule: rules.Rule, only: tuple[str, ...] = ALGORITHMS, **traits: Any) -> Any:
    """A key that a resume must keep. `only` lists the built-in algorithms that read it."""
    metadata = {"rule": rule, "only": only, "resumable": False, **traits}
    return dataclasses.field(default=default, metadata=metadata)


def _free(default: Any, rule: rules.Rule, only: tuple[str, ...] = ALGORITHMS, **traits: Any) -> Any:
    """A key that may change on a resume: it shapes no stored tensor, and no counter's meaning."""
    return _key(default, rule, only, resumable=True, **traits)


def _tuned(rule: rules.Rule, only: tuple[str, ...] = ALGORITHMS, **traits: Any) -> Any:
    """A key whose default follows `algo.name`. It is `auto` only for as long as that is."""
    return _key("auto", auto_or(rule), only, **traits)


def _path() -> Any:
    return _free(None, optional(rules.text), path=True)


def _mapping(
    only: tuple[str, ...] = ALGORITHMS, rule: rules.Rule = rules.mapping, **traits: Any
) -> Any:
    metadata = _key(None, rule, only, open=True, **traits).metadata
    return dataclasses.field(default_factory=dict, metadata=metadata)


def _setting(default: int | None, maximum: int | None = None, **traits: Any) -> Any:
    """A key of `RuntimeSettings`. It stays None when omitted, so that the manifest can tell."""
    traits = {"default": default, "maximum": maximum, "resumable": True, **traits}
    metadata = {**_key(None, optional(count(1, maximum or rules.LARGEST_COUNT))).metadata, **traits}
    return dataclasses.field(default=None, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    """The `env` section: which environment to build, and how."""

    # A Gymnasium id; "module:Id" imports the module first.
    id: str | None = _key(None, optional(rules.text))
    # Or "module:function", which builds one environment or a vector of them.
    factory: str | None = _key(None, optional(rules.factory))
    # What simulates `id`. With a factory, `tensor` says that it takes and returns tensors.
    backend: str = _key("gymnasium", choice("gymnasium", "envpool", "mujoco", "tensor"))
    # Where a tensor task runs. Passed to a factory that takes `device`.
    device: str = _free("cpu", rules.device)
    # Keyword arguments for `gymnasium.make` or the factory.
    kwargs: dict[str, Any] = _mapping()
    # Laid over `kwargs` for evaluation.
    eval_kwargs: dict[str, Any] = _mapping(resumable=True)
    # Each wrapper's name and keywords, innermost first.
    wrappers: list[dict[str, dict[str, Any]]] = dataclasses.field(
        default_factory=list, metadata=_key(None, rules.wrappers).metadata
    )
    # Parameters of the environment that follow the run's steps.
    curriculum: dict[str, Any] = _mapping(rule=read_curriculum, resumable=True)
    # New weights and constants for a component task, by component.
    components: dict[str, Any] = _mapping()
    # Keys of `info` whose means go to the metrics, beside all that is in `info["log"]`.
    log_info: tuple[str, ...] | None = _free(None, optional(several(rules.text, most=256)))


@dataclass(frozen=True, kw_only=True)
class ObservationConfig:
    """The keys of `algo` that say how networks read observations."""

    # What comes before each network. Auto is conv when a network sees an image.
    encoder: str = _key("auto", auto_or(choice("flat", "conv", or_import=True)))
    # Observation groups that the actor sees; null selects everything.
    actor_obs_groups: tuple[str, ...] | None = _key(None, optional(several(rules.text, most=256)))
    # Those that the critic sees; null means the actor's.
    critic_obs_groups: tuple[str, ...] | None = _key(
        None, optional(several(rules.text, most=256)), _WITH_CRITIC
    )
    # Scale network inputs by their running mean and variance. Auto does so on-policy.
    normalize_observations: bool | str = _key("auto", auto_or(rules.flag))
    # A recurrent layer over the actor's observations, whose output every network also sees.
    memory: str | None = _key(None, optional(choice("gru", "lstm")))
    memory_size: int = _key(64, count(1, 2**14))


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(ObservationConfig):
    """The keys of `algo` that shape a `Network`."""

    hidden_sizes: Tuned = _tuned(_LAYERS)
    # Null means `hidden_sizes`.
    critic_hidden_sizes: Tuned = _key("auto", optional(auto_or(_LAYERS)), _WITH_CRITIC)
    activation: str = _key("relu", choice("relu", "silu", "elu", "tanh"))
    layer_norm: bool = _key(False, rules.flag)
    batch_norm: Tuned = _tuned(rules.flag, _ACTOR_CRITIC)
    # After each step, rescale the weights to fixed norms.
    unit_norm: Tuned = _tuned(rules.flag, _ACTOR_CRITIC)
    # Or "module:Class", a torch module to use in place of each MLP.
    network: Tuned = _tuned(choice("mlp", "residual", or_import=True))


@dataclass(frozen=True, kw_only=True)
class AdamConfig:
    """The keys of `algo` that the optimiser reads."""

    learning_rate: Tuned = _tuned(number(0, above=True), resumable=True)
    adam_betas: Tuned = _tuned(rules.pair(number(0, 0.999999)))
    # Decoupled, as in AdamW.
    weight_decay: float = _free(0.0, number(0))
    # Null means `learning_rate`.
    critic_learning_rate: float | None = _free(None, optional(number(0, above=True)), _ACTOR_CRITIC)
    # What a gradient's norm is clipped to, where 0 is no clipping. Auto is 1 on-policy, else 0.
    max_grad_norm: float | str = _free("auto", auto_or(number(0)))
    # How the rates change over the run. Auto is adaptive on-policy, and else constant.
    lr_schedule: str = _free("auto", auto_or(choice("constant", "linear", "cosine", "adaptive")))
    # Where a linear or cosine schedule ends, as a share of the first rate.
    final_lr_share: Tuned = _tuned(number(0, 1), resumable=True)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The keys of `algo` that the replay and its sampler read."""

    # Transitions kept; the oldest are overwritten.
    replay_capacity: int = _key(1_000_000, count(), _OFF_POLICY)
    # Draw rows in proportion to their last error, to the power `priority_exponent`.
    prioritized: bool = _free(False, rules.flag, _OFF_POLICY)
    priority_exponent: float = _key(0.6, number(0, 1), _OFF_POLICY)
    # How fully importance weights undo that bias.
    importance_exponent: float = _free(0.4, number(0, 1), _OFF_POLICY)
    # With a memory: the steps that are trained in a row, and those before that only warm it up.
    sequence_length: int = _free(16, count(1, 1024))
    burn_in: int = _free(8, count(0, 1024), _OFF_POLICY)


@dataclass(frozen=True, kw_only=True)
class AlgoConfig(NetworkConfig, AdamConfig, ReplayConfig):
    """The `algo` section. Only algorithms read all of it; each part takes its own parent."""

    # Auto takes the algorithm that suits the action space.
    name: str = _key("auto", auto_or(choice(*ALGORITHMS, or_import=True)))
    # Whatever an algorithm of your own wants to read.
    kwargs: dict[str, Any] = _mapping(only=())
    # Environments over all collectors.
    num_envs: int = _free(8, count(1, 2**20))
    batch_size: int | None = _setting(256, only=_OFF_POLICY)
    # Updates for every `num_envs` transitions.
    updates_per_step: int | None = _setting(4, only=_OFF_POLICY)
    # Transitions taken with random actions before the first update.
    learning_starts: Tuned = _tuned(count(0), _OFF_POLICY)
    gamma: float = _key(0.99, number(0, 1))
    # How far the target critics move towards the critics in each update.
    tau: Tuned = _tuned(number(0, 1, above=True), _OFF_POLICY, resumable=True)
    # The most steps that one row spans.
    n_step: Tuned = _tuned(count(1, 1000), _OFF_POLICY)
    # Scale rewards by the running discounted return.
    normalize_rewards: Tuned = _tuned(rules.flag, _OFF_POLICY)
    # The most steps for which exploration noise is held.
    noise_hold: Tuned = _tuned(count(1, 1000), _OFF_POLICY, resumable=True)
    # Hindsight replay: rows with a goal that was reached later, for each real row.
    her_goals: int = _free(0, count(0, 64), _OFF_POLICY)

    # Critic updates for each of the actor's; auto is 1 for SAC and 2 for TD3.
    actor_interval: int | str = _key("auto", auto_or(count(1, 16)), _ACTOR_CRITIC)
    # Without them, the critics themselves value the next state.
    target_critics: Tuned = _tuned(rules.flag, _ACTOR_CRITIC)
    # What critics multiply rewards by.
    reward_scale: Tuned = _tuned(number(0, above=True), _ACTOR_CRITIC)
    # Makes each critic a distribution over this many values, spread over `value_range`.
    atoms: Tuned = _key("auto", optional(auto_or(count(2, 1024))), _ACTOR_CRITIC)
    value_range: Tuned = _tuned(rules.span(number()), _ACTOR_CRITIC)

    # Where the entropy temperature starts.
    initial_temperature: Tuned = _tuned(number(0, above=True), _SAC)
    # The entropy that the temperature steers to; auto is minus the action size.
    target_entropy: float | str = _free("auto", auto_or(number()), _SAC)
    # The most that `info["cost"]` may average in a step; null ignores costs.
    cost_budget: float | None = _free(None, optional(number(0)), ("sac",))
    # How fast the price of cost moves, and how high it may go.
    multiplier_rate: float = _free(0.002, number(0, above=True), ("sac",))
    max_multiplier: float = _free(20.0, number(0, above=True), ("sac",))

    # Each episode of each environment draws its noise scale from this range.
    exploration_noise: tuple[float, ...] = _free((0.05, 0.4), rules.span(number(0)), ("td3",))
    # The noise on a target's action, and where it is clipped.
    target_noise: float = _key(0.2, number(0), ("td3",))
    target_noise_clip: float = _key(0.5, number(0), ("td3",))

    # The chance of a random action falls from 1 to `epsilon` over `epsilon_steps` transitions.
    epsilon: Tuned = _tuned(number(0, 1), ("dqn",), resumable=True)
    epsilon_steps: int = _free(10_000, count(0), ("dqn",))
    double: bool = _key(True, rules.flag, ("dqn",))
    dueling: bool = _key(True, rules.flag, ("dqn",))
    # What Q moves towards: the best next action's value, the next action's, or the return.
    target: str = _key("max", choice("max", "sarsa", "monte_carlo"), ("dqn",))
    # An ensemble's size, each row's chance to train each head, and the heads' fixed random offset.
    heads: int = _key(1, count(1, 256), ("dqn",))
    head_probability: float = _key(0.5, number(0, 1, above=True), ("dqn",))
    prior_scale: float = _key(0.0, number(0), ("dqn",))

    # Steps of each environment in a rollout, passes over it, and minibatches in a pass.
    rollout_steps: int = _key(128, count(2, 2**20), _ON_POLICY)
    epochs: int = _key(5, count(1, 1000), _ON_POLICY)
    minibatches: int = _key(4, count(1, 2**16), _ON_POLICY)
    gae_lambda: float = _free(0.95, number(0, 1), _ON_POLICY)
    clip_range: float = _free(0.2, number(0, above=True), _ON_POLICY)
    # The weights of the entropy bonus and of the value loss.
    entropy_weight: float = _free(0.0, number(0), _ON_POLICY)
    value_weight: float = _free(0.5, number(0), _ON_POLICY)
    # The KL divergence that the adaptive schedule keeps within a factor of two.
    target_kl: float = _free(0.01, number(0, above=True), _ON_POLICY)
    # Where a continuous action's standard deviation starts, in half-widths of its range.
    initial_std: float = _key(1.0, number(0, above=True), _ON_POLICY)
    # Train the critic on returns scaled by their running mean and variance.
    normalize_returns: bool = _key(True, rules.flag, _ON_POLICY)

    def __post_init__(self) -> None:
        if self.name != "auto":
            vars(self).update(unset_values(self, STANDARD | RECIPES.get(self.name, {})))


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The `training` section: how long, where and how a run trains, and what it reports."""

    # Null makes a new folder under runs/.
    run_dir: str | None = _path()
    # A run directory or a saved `TransitionBatch`, whose rows a new run's replay starts with.
    initial_replay: str | None = _path()
    # A run whose weights and normalisers a new run starts with.
    init_from: str | None = _path()
    seed: int = _key(0, count(0))
    # Transitions to collect.
    total_steps: int = _free(100_000, count())
    # Stop when `mean_return` exceeds it.
    stop_at_return: float | None = _free(None, optional(number()))
    # The learner's device; auto takes a GPU when there is one.
    device: str = _free("auto", auto_or(rules.device))
    # Auto takes bf16 where the processor computes it natively.
    precision: str = _free("auto", auto_or(choice("fp32", "bf16")))
    # Auto compiles the update where it can, and runs it eagerly elsewhere.
    compile: bool | str = _free("auto", auto_or(rules.flag))
    mode: str = _free("async", choice("async", "deterministic", "serial"))
    num_collectors: int | str = _free("auto", auto_or(count(1, 1024)))
    # Data-parallel learners, which share each batch and the replay between them.
    num_learners: int = _free(1, count(1, 64))
    # Auto is a thread of the learner on a GPU, and a process of its own otherwise.
    inference_host: str = _free("auto", auto_or(choice("process", "thread")))
    # Where a collector's requests and rows live.
    collector_tensor_device: str = _free("auto", auto_or(choice("cpu", "cuda")))
    # Let a CUDA environment reach a CUDA learner through host memory.
    allow_cpu_carrier: bool = _free(False, rules.flag)
    # Requests that a collector may have in flight.
    inference_slot_capacity: int | None = _setting(1, 16)
    # Vector steps between a collector's reports.
    collector_metrics_interval: int | None = _setting(32, 10_000)
    # Ingress slots for each collector.
    replay_ingress_depth: int | None = _setting(4, 16)
    # Rows in each ingress slot; `algo.num_envs` when omitted.
    replay_ingress_slot_rows: int | None = _setting(None)
    checkpoint_interval_s: float = _free(300.0, number(0, above=True))
    # Whether checkpoints hold the replay.
    save_replay: bool = _free(True, rules.flag)
    # The metric that names the best checkpoint: its highest, or after a minus its lowest.
    best_by: str = _free("mean_return", rules.text)
    # Restarts that one process may have within ten minutes before the run fails.
    max_restarts: int = _free(5, count(0))
    # The share of steps that may raise an error or be non-finite before the run fails.
    max_bad_share: float = _free(0.05, number(0, 0.5))
    # Seconds of silence that count as a hang; auto follows the slowest step seen.
    hang_timeout_s: float | str = _free("auto", auto_or(number(1)))

    # Transitions between evaluations; null runs no evaluator.
    eval_interval: int | None = _free(None, optional(count()))
    eval_episodes: int = _free(10, count(1, 100_000))
    # Where an evaluation cuts an episode that does not end.
    eval_max_steps: int = _free(10_000, count())
    tensorboard: bool = _free(True, rules.flag)
    # The Weights & Biases project to log to.
    wandb_project: str | None = _free(None, optional(rules.text))
    # The port that serves Prometheus metrics, and the address that it listens on.
    prometheus_port: int | None = _free(None, optional(count(1, 65535)))
    prometheus_host: str = _free("127.0.0.1", rules.text)
    # Write trace.json, with every process on one timeline.
    trace: bool = _free(False, rules.flag)


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """The `cluster` section: the Ray nodes to collect on."""

    # A running Ray cluster's head, as host:port, or auto. Null collects on this machine.
    address: str | None = _free(None, optional(rules.cluster_address))
    # Nodes to collect on; auto is all that have `cpus_per_node`.
    num_nodes: int | str = _free("auto", auto_or(count(1, 4096)))
    # What each takes of a node; auto is all the CPUs of the smallest.
    cpus_per_node: int | str = _free("auto", auto_or(count(1, 4096)))


@dataclass(frozen=True, kw_only=True)
class Config:
    """A whole config. Each key's default and rule are its field's."""

    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    algo: AlgoConfig = dataclasses.field(default_factory=AlgoConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)
    cluster: ClusterConfig = dataclasses.field(default_factory=ClusterConfig)


SECTIONS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
KEYS = {
    f"{section}.{field.name}": field
    for section, schema in SECTIONS.items()
    for field in dataclasses.fields(schema)
}
