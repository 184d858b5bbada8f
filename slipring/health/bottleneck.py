"""Which part holds a run back, and what to change."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

ADVICE = {
    "learner": "The learner is the limit. Lower algo.updates_per_step, algo.batch_size or "
    "algo.hidden_sizes, or use a GPU.",
    "inference": "Collectors wait for actions. Raise training.inference_slot_capacity or "
    "algo.num_envs, or lower algo.hidden_sizes.",
    "environment": "The environments are the limit. Raise training.num_collectors or use a batched "
    "env.backend; a higher algo.updates_per_step is free.",
    "none": "",
}


def bottleneck(processes: Sequence[Mapping[str, Any]]) -> str:
    """The part that holds a run back.

    `learner`, `inference` or `environment`; `none` while the learner is not at work.
    """
    learner = next((entry for entry in processes if entry["role"] == "learner"), None)
    if learner is None or learner["state"] != "running":
        return "none"
    collectors = [
        p["waits"] for p in processes if (p["role"], p["state"]) == ("collector", "running")
    ]
    if not collectors:
        return "environment"
    # A learner that hardly ever waits for rows is the limit, however busy the others are.
    if learner.get("has_updated") and learner["waits"].get("rows", 0.0) < 0.1:
        return "learner"
    served = statistics.fmean(waits.get("inference", 0.0) for waits in collectors)
    stepping = statistics.fmean(1 - sum(waits.values()) for waits in collectors)
    return "inference" if served > stepping else "environment"
