"""Brings the manifest of an older checkpoint to the current format. No other file changes."""

import statistics
from typing import Any

Manifest = dict[str, Any]
# The source, type and key of each field that version 2 knew by its name alone.
_FIELDS_OF_VERSION_2 = {
    "state": ("state", "uint8", "reward"),
    "next_state": ("next_state", "uint8", "reward"),
    "action": ("action", "float32", "reward"),
    "reward": ("window_sum", "float32", "reward"),
    "done": ("terminated", "bool", "reward"),
    "truncated": ("truncated", "bool", "reward"),
    "time_diff": ("span", "int32", "reward"),
    "next_action": ("next_action", "float32", "reward"),
    "curr_available_actions": ("state_info", "float32", "candidates"),
    "next_available_actions": ("next_state_info", "float32", "candidates"),
    "curr_unavailable_actions_mask": ("state_info", "bool", "unavailable"),
    "next_unavailable_actions_mask": ("next_state_info", "bool", "unavailable"),
    "weight": ("constant", "float32", "reward"),
    "cum_reward": ("episode_sum", "float32", "reward"),
    "cost": ("window_sum", "float32", "cost"),
    "bootstrap_mask": ("bernoulli", "bool", "reward"),
}


def migrate(manifest: Manifest) -> None:
    """Bring `manifest` to the current format, in place."""
    for step in (_from_version_1, _from_version_2)[manifest["format_version"] - 1 :]:
        step(manifest)


def _from_version_1(manifest: Manifest) -> None:
    """It had only SAC and Box spaces."""
    manifest["actions"], manifest["components"] = manifest.pop("action_bounds"), False
    manifest["schema"]["heads"], manifest["schema"]["layout"]["offers"] = 1, []
    for leaf in manifest["schema"]["layout"]["leaves"]:
        leaf["classes"] = []


def _from_version_2(manifest: Manifest) -> None:
    """It had one checksum for a segment, the last ten returns, and one rule for all images."""
    _declare_fields(manifest)
    _split_actions(manifest)
    for segment in manifest["replay"]["segments"]:
        segment["block_rows"], segment["crc32s"] = segment["count"], [segment.pop("crc32")]

    config, progress = manifest["config"], manifest["progress"]
    envs, returns = config["algo"]["num_envs"], progress.pop("returns")
    progress["mean_return"] = statistics.fmean(returns) if returns else None
    progress["complete"] = len(returns) >= max(10, envs)

    collectors = config["training"]["num_collectors"]
    local = isinstance(collectors, int) and not config.get("cluster", {}).get("address")
    manifest["envs_per_process"] = -(-envs // collectors) if local else 1
    manifest["kwargs"], manifest["env_spec"], manifest["pickled"] = "{}", None, False
    manifest["pacing_origin"] = [0, 0]

    layout = manifest["schema"]["layout"]
    layout["mask_leaf"], layout["action_info"] = None, layout.pop("offers")
    for column in (*layout["leaves"], *layout["action_info"]):
        shape = column["shape"]
        column["image_axis"] = column["bounds"] = None
        if column["dtype"] == "uint8" and not column["classes"] and 2 <= len(shape) <= 4:
            side, axis = max((min(shape[i : i + 2]), i) for i in range(len(shape) - 1))
            if side >= 8:
                column["image_axis"], column["bounds"] = axis, [0.0, 255.0]


def _declare_fields(manifest: Manifest) -> None:
    schema, fields = manifest["schema"], []
    heads = schema.pop("heads")
    for name in schema["fields"]:
        source, dtype, key = _FIELDS_OF_VERSION_2[name]
        field = {"name": name, "source": source, "shape": [], "dtype": dtype, "key": key}
        fields.append(field | {"value": 1.0})
        if source == "bernoulli":
            fields[-1] |= {
                "shape": [heads],
                "value": manifest["config"]["algo"]["head_probability"],
            }
    schema["fields"] = fields


def _split_actions(manifest: Manifest) -> None:
    part = manifest["actions"]
    shape, dtype = part.pop("shape", []), part.pop("dtype", "int64")
    manifest["actions"] = {"parts": [part], "shape": shape, "dtype": dtype, "members": []}
