"""Brings the manifest of an older checkpoint to the current format. No other file changes."""

import statistics
from typing import Any

Manifest = dict[str, Any]


def migrate(manifest: Manifest) -> None:
    for step in (_from_version_1, _from_version_2)[manifest["format_version"] - 1 :]:
        step(manifest)


def _from_version_1(manifest: Manifest) -> None:
    """It had only SAC, Box spaces and flat inputs."""
    manifest["actions"], manifest["components"] = manifest.pop("action_bounds"), False
    manifest["config"]["algo"]["encoder"] = "flat"
    manifest["schema"]["heads"], manifest["schema"]["layout"]["offers"] = 1, []
    for leaf in manifest["schema"]["layout"]["leaves"]:
        leaf["classes"] = []


def _from_version_2(manifest: Manifest) -> None:
    """It had one checksum for a segment, the last ten returns, and one rule for all images."""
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

    layout = manifest["schema"]["layout"]
    layout["mask_leaf"], layout["action_info"] = None, layout.pop("offers")
    for column in (*layout["leaves"], *layout["action_info"]):
        shape = column["shape"]
        column["image_axis"] = column["bounds"] = None
        if column["dtype"] == "uint8" and not column["classes"] and 2 <= len(shape) <= 4:
            side, axis = max((min(shape[i : i + 2]), i) for i in range(len(shape) - 1))
            if side >= 8:
                column["image_axis"], column["bounds"] = axis, [0.0, 255.0]
