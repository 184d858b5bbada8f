"""A plan as `run_config.json` records it, and as `--dry-run` prints it."""

import dataclasses
import os
import platform
from importlib.metadata import version
from typing import Any

from slipring.health.workers import HOST
from slipring.runtime.budget import DISK, Budget, size_text
from slipring.runtime.plan import Plan
from slipring.version import __version__


def as_json(plan: Plan, budget: Budget) -> dict[str, Any]:
    """The content of `run_config.json`."""
    libraries = {name: version(name) for name in ("torch", "numpy", "gymnasium")}
    resolved = {"precision": plan.precision, "compile": plan.learner.compile}
    for name in ("num_collectors", "learner_threads", "inference_host"):
        resolved[name] = getattr(plan.topology, name)
    return {
        **plan.learner.stored,
        "launcher": {"host": HOST, "pid": os.getpid()},
        "settings": plan.settings.manifest(),
        "placement": dataclasses.asdict(plan.placement),
        "resolved": resolved,
        "memory_budget": [dataclasses.asdict(e) for e in budget.items if e.device != DISK],
        "disk_budget": [dataclasses.asdict(e) for e in budget.on(DISK)],
        "versions": {
            "slipring": __version__,
            "python": platform.python_version(),
            **libraries,
        },
        "hardware": {
            "platform": platform.platform(),
            "cores": plan.topology.cores,
            "memory_bytes": {k: size for k, size in budget.room.items() if k != DISK},
        },
    }


def headline(plan: Plan) -> str:
    """A plan in one line."""
    config, collectors = plan.config, plan.topology.num_collectors
    places = f"on {collectors} node" if plan.topology.node_cpus else f"in {collectors} collector"
    learners = (
        "learner"
        if len(plan.topology.learner_devices) == 1
        else f"{len(plan.topology.learner_devices)} learners"
    )
    return (
        f"{config.algo.name} on {config.env.id or config.env.factory}: {config.algo.num_envs} "
        f"environments {places}{'s' * (collectors > 1)}, {learners} on "
        f"{plan.placement.learner_device} ({plan.precision}, "
        f"{'compiled' if plan.learner.compile else 'eager'}, {config.training.mode})"
    )


def as_text(plan: Plan, budget: Budget) -> str:
    """The output of `--dry-run`."""
    layout, placement = plan.schema.layout, plan.placement
    server = f"a {plan.topology.inference_host} on {placement.server_device}"
    lines = [
        headline(plan),
        f"  inference: {'on each node' if plan.topology.node_cpus else server}",
    ]
    lines += [f"  learner threads: {plan.topology.learner_threads} of {plan.topology.cores} cores"]
    lines += [f"  copy in {copy}" for copy in placement.copies]
    lines += ["", f"Observations, in rows of {plan.schema.nbytes} bytes"]
    for index, leaf in enumerate(layout.leaves):
        users = [name for name in ("actor", "critic") if index in getattr(layout, name)]
        lines += [
            f"  {leaf.name}: {leaf.dtype}{list(leaf.shape)}, {' and '.join(users) or 'unused'}"
        ]
    lines += [
        f"  {column.name} actions: {column.dtype}{list(column.shape)}"
        for column in layout.action_info
    ]
    lines += [f"  {name}: not an array, ignored" for name in plan.source.ignored]
    lines += ["", "Settings"]
    for setting in plan.settings.origins:
        origin = " (default)" if setting.configured is None else ""
        lines += [f"  {setting.key}: {setting.effective:,}{origin}"]
    for device, offered in budget.room.items():
        here = budget.on(device)
        total = size_text(sum(expense.nbytes for expense in here))
        title = "Disk budget" if device == DISK else f"Memory budget on {device}"
        lines += ["", f"{title}: {total} of {size_text(offered)}"]
        lines += [f"  {e.name:<20}{size_text(e.nbytes):>12}  {e.key}" for e in here]
    return "\n".join(lines)
