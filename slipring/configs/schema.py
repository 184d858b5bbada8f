"""Every config key, with its default and its rule."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slipring.configs import rules
from slipring.configs.errors import ConfigError
from slipring.configs.rules import auto_or, choice, count, number, optional, several


def _key(default: Any, rule: rules.Rule) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule})


def _setting(default: int | None, maximum: int | None = None) -> Any:
    """A key of `RuntimeSettings`. It stays None when omitted, so that the manifest can tell."""
    rule = count(1, maximum or rules.LARGEST_COUNT)
    return dataclasses.field(
        default=None, metadata={"rule": optional(rule), "default": default, "maximum": maximum}
    )


@dataclass(frozen=True, kw_only=True)
class EnvConfig:
    # A Gymnasium id; "module:Id" imports the module first.
    id: str | None = _key(None, optional(rules.text))
    # Or "module:function", which builds one environment or a vector of them.
    factory: str | None = _key(None, optional(rules.text))
    # What simulates `id`. With a factory, `tensor` says that it takes and returns tensors.
    backend: str = _key("gymnasium", choice("gymnasium", "envpool", "mujoco", "tensor"))
    # Where a tensor task runs. Passed to a factory that takes `device`.
    device: str = _key("cpu", rules.device)
    # Keyword arguments for `gymnasium.make` or the factory.
    kwargs: dict[str, Any] = dataclasses.field(
        default_factory=dict, metadata={"rule": rules.mapping}
    )


@dataclass(frozen=True, kw_only=True)
class AlgoConfig:
    # Auto takes the algorithm that suits the action space.
    name: str = _key("auto", auto_or(choice("sac")))
    # Environments over all collectors.
    num_envs: int = _key(8, count(1, 2**20))
    batch_size: int | None = _setting(256)
    # Updates for every `num_envs` transitions.
    updates_per_step: int | None = _setting(4)
    # Transitions taken with random actions before the first update.
    learning_starts: int = _key(1000, count(0))
    # Transitions kept; the oldest are overwritten.
    replay_capacity: int = _key(1_000_000, count())
    learning_rate: float = _key(1e-3, number(0, above=True))
    gamma: float = _key(0.99, number(0, 1))
    # How far the target critics move towards the critics in each update.
    tau: float = _key(0.005, number(0, 1, above=True))
    # The most steps that one row spans.
    n_step: int = _key(1, count(1, 1000))
    hidden_sizes: tuple[int, ...] = _key((256, 256), several(count(1, 2**16), most=32))
    # Observation groups that the actor sees; null selects everything.
    actor_obs_groups: tuple[str, ...] | None = _key(None, optional(several(rules.text, most=256)))
    # Those that the critic sees; null means the actor's.
    critic_obs_groups: tuple[str, ...] | None = _key(None, optional(several(rules.text, most=256)))
    # Scale network inputs by their running mean and variance.
    normalize_observations: bool = _key(False, rules.flag)
    # Where the entropy temperature starts.
    initial_temperature: float = _key(1.0, number(0, above=True))
    # The entropy that the temperature steers to; auto is minus the action size.
    target_entropy: float | str = _key("auto", auto_or(number()))


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    # Null makes a new folder under runs/.
    run_dir: str | None = _key(None, optional(rules.text))
    seed: int = _key(0, count(0))
    # Transitions to collect.
    total_steps: int = _key(100_000, count())
    # Stop when the mean of the last 10 episodes exceeds it.
    stop_at_return: float | None = _key(None, optional(number()))
    # The learner's device; auto takes a GPU when there is one.
    device: str = _key("auto", auto_or(rules.device))
    # Auto takes bf16 where the processor computes it natively.
    precision: str = _key("auto", auto_or(choice("fp32", "bf16")))
    # Auto compiles the update where it can, and runs it eagerly elsewhere.
    compile: bool | str = _key("auto", auto_or(rules.flag))
    mode: str = _key("async", choice("async", "deterministic", "serial"))
    num_collectors: int | str = _key("auto", auto_or(count(1, 1024)))
    # Auto is a thread of the learner on a GPU, and a process of its own otherwise.
    inference_host: str = _key("auto", auto_or(choice("process", "thread")))
    # Where a collector's requests and rows live.
    collector_tensor_device: str = _key("auto", auto_or(choice("cpu", "cuda")))
    # Let a CUDA environment reach a CUDA learner through host memory.
    allow_cpu_carrier: bool = _key(False, rules.flag)
    # Requests that a collector may have in flight.
    inference_slot_capacity: int | None = _setting(1, 16)
    # Vector steps between a collector's reports.
    collector_metrics_interval: int | None = _setting(32, 10_000)
    # Ingress slots for each collector.
    replay_ingress_depth: int | None = _setting(4, 16)
    # Rows in each ingress slot; `algo.num_envs` when omitted.
    replay_ingress_slot_rows: int | None = _setting(None)
    checkpoint_interval_s: float = _key(300.0, number(0, above=True))
    # Restarts that one process may have within ten minutes before the run fails.
    max_restarts: int = _key(5, count(0))
    # Seconds of silence that count as a hang; auto follows the slowest step seen.
    hang_timeout_s: float | str = _key("auto", auto_or(number(1)))


@dataclass(frozen=True, kw_only=True)
class Config:
    env: EnvConfig = dataclasses.field(default_factory=EnvConfig)
    algo: AlgoConfig = dataclasses.field(default_factory=AlgoConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)


SECTIONS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
KEYS = {
    f"{section}.{field.name}": field
    for section, schema in SECTIONS.items()
    for field in dataclasses.fields(schema)
}

_UNILAB_KEYS = (
    "training.sim_carrier_device",
    "training.inference_transport",
    "env.tensor_runtime",
    "env.tensor_runtime_device",
)


def dotted_values(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """The values of a config tree by dotted key. Refuses keys that do not exist."""
    values = {}
    for section, entries in tree.items():
        if section not in SECTIONS:
            raise _unknown(str(section))
        if entries is not None and not isinstance(entries, Mapping):
            raise ConfigError(section, "expected indented `key: value` lines under this section")
        for name, value in (entries or {}).items():
            key = f"{section}.{name}"
            if key not in KEYS:
                raise _unknown(key)
            values[key] = value
    return values


def build_config(values: Mapping[str, Any]) -> Config:
    """The config with these dotted values, each checked by its rule, and defaults for the rest."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections[section][name] = KEYS[key].metadata["rule"](key, value)
    return Config(**{name: SECTIONS[name](**entries) for name, entries in sections.items()})


def _unknown(key: str) -> ConfigError:
    if key in _UNILAB_KEYS:
        return ConfigError(key, "unknown key; use training.collector_tensor_device instead")
    if key in KEYS:
        section, _, name = key.partition(".")
        return ConfigError(key, f"in a file, write `{name}:` indented under `{section}:`")

    def likeness(known: str) -> tuple[float, float]:
        # The last part counts first, so that a key in the wrong section finds its home.
        last = difflib.SequenceMatcher(None, key.lower().split(".")[-1], known.split(".")[-1])
        return last.ratio(), difflib.SequenceMatcher(None, key, known).ratio()

    nearest = max([*KEYS] if "." in key else [*SECTIONS, *KEYS], key=likeness)
    return ConfigError(key, f"unknown key; the nearest valid key is {nearest}")


def as_tree(config: Config) -> dict[str, dict[str, Any]]:
    """The config as nested dictionaries, without the keys that are not set."""
    return {
        section: {name: value for name, value in entries.items() if value is not None}
        for section, entries in dataclasses.asdict(config).items()
    }
