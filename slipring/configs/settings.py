"""`RuntimeSettings`: the numbers that size every ring, resolved once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from slipring.configs import rules
from slipring.configs.errors import ConfigError
from slipring.configs.schema import KEYS, Config
from slipring.configs.tree import as_tree, dotted_values

SETTING_KEYS = tuple(key for key, field in KEYS.items() if "maximum" in field.metadata)


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One key of `RuntimeSettings`, and where its value came from."""

    key: str
    configured: int | None
    default: int
    effective: int
    maximum: int | None


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    """The counts that size a run's rings and batches, with defaults filled in."""

    num_envs: int
    batch_size: int
    updates_per_step: int
    inference_slot_capacity: int
    collector_metrics_interval: int
    replay_ingress_depth: int
    replay_ingress_slot_rows: int
    origins: tuple[Setting, ...]

    def manifest(self) -> dict[str, dict[str, int | None]]:
        """For each setting: `configured` (None when not set), `default`, `effective`, `maximum`."""
        return {
            setting.key.partition(".")[2]: {k: v for k, v in vars(setting).items() if k != "key"}
            for setting in self.origins
        }


def check_setting(
    values: Mapping[str, Any], key: str, algo_name: str, maximum: int | None = None
) -> int | None:
    """The setting's value among dotted `values`, or None where it takes its default."""
    if key not in values or (values[key] is None and key.startswith("training.")):
        return None
    return _count(key, values[key], algo_name, maximum or KEYS[key].metadata["maximum"])


def resolve_runtime_settings(
    cfg: Config | Mapping[Any, Any],
    *,
    algo_name: str,
    num_envs: int,
    ingress_rows_limit: int | None = None,
    defaults: Mapping[str, int] | None = None,
) -> RuntimeSettings:
    """Check the settings in `cfg` and fill in their defaults. Nothing is clamped.

    `ingress_rows_limit` is how many rows one collector's ingress ring has memory for. `defaults`
    are an algorithm's own, by name.
    """
    values = dotted_values(as_tree(cfg) if isinstance(cfg, Config) else cfg)
    num_envs = _count("algo.num_envs", num_envs, algo_name, None)
    origins: list[Setting] = []
    effective: dict[str, int] = {}
    for key in SETTING_KEYS:
        name = key.partition(".")[2]
        default, maximum = KEYS[key].metadata["default"], KEYS[key].metadata["maximum"]
        if name == "replay_ingress_slot_rows":
            default = num_envs
            if ingress_rows_limit is not None:
                maximum = max(1, ingress_rows_limit // effective["replay_ingress_depth"])
        default = (defaults or {}).get(name, default)
        configured = check_setting(values, key, algo_name, maximum)
        effective[name] = value = configured or default
        origins.append(
            Setting(
                key=key, configured=configured, default=default, effective=value, maximum=maximum
            )
        )
    return RuntimeSettings(num_envs=num_envs, origins=tuple(origins), **effective)


def _count(key: str, value: Any, algo_name: str, maximum: int | None) -> int:
    try:
        return int(rules.count(1, maximum or rules.LARGEST_COUNT, allow_text=False)(key, value))
    except ConfigError as error:
        raise type(error)(key, f"{error.cause} (algorithm {algo_name})") from None
