"""A plan as `run_config.json` records it, and as `--dry-run` prints it."""

import dataclasses
import os
import platform
from importlib.metadata import version
from typing import Any

from slipring.health.workers import HOST
from slipring.runtime.budget import DISK, size_text
from slipring.runtime.plan import Plan
from slipring.version import __version__


def as_json(plan: Plan) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "numpy", "gymnasium")}
    resolved = ("precision", "compile", "num_collectors", "learner_threads", "inference_host")
    return {
        **plan.stored(),
        "launcher": {"host": HOST, "pid": os.getpid()},
        "settings": plan.settings.manifest(),
        "placement": dataclasses.asdict(plan.placement),
        "resolved": {name: getattr(plan, name) for name in resolved},
        "memory_budget": [dataclasses.asdict(e) for e in plan.budget if e.device != DISK],
        "disk_budget": [dataclasses.asdict(e) for e in plan.budget if e.device == DISK],
        "versions": {
            "slipring": __version__,
            "python": platform.python_version(),
            **libraries,
        },
        "hardware": {
            "platform": platform.platform(),
            "cores": plan.cores,
            "memory_bytes": {k: size for k, size in plan.memory.items() if k != DISK},
        },
    }


def headline(plan: Plan) -> str:
    config, collectors = plan.config, plan.num_collectors
    places = f"on {collectors} node" if plan.node_cpus else f"in {collectors} collector"
    learners = (
        "learner" if len(plan.learner_devices) == 1 else f"{len(plan.learner_devices)} learners"
    )
    return (
        f"{config.algo.name} on {config.env.id or config.env.factory}: {config.algo.num_envs} "
        f"environments {places}{'s' * (collectors > 1)}, {learners} on "
        f"{plan.placement.learner_device} ({plan.precision}, "
        f"{'compiled' if plan.compile else 'eager'}, {config.training.mode})"
    )


def as_text(plan: Plan) -> str:
    layout, placement = plan.schema.layout, plan.placement
    server = f"a {plan.inference_host} on {placement.server_device}"
    lines = [headline(plan), f"  inference: {'on each node' if plan.node_cpus else server}"]
    lines += [f"  learner threads: {plan.learner_threads} of {plan.cores} cores"]
    lines += [f"  copy in {copy}" for copy in placement.copies]
    lines += ["", f"Observations, in rows of {plan.schema.nbytes} bytes"]
    for index, leaf in enumerate(layout.leaves):
        users = [name for name in ("actor", "critic") if index in getattr(layout, name)]
        lines += [
            f"  {leaf.name}: {leaf.dtype}{list(leaf.shape)}, {' and '.join(users) or 'unused'}"
        ]
    lines += [
        f"  {offer.name} actions: {offer.dtype}{list(offer.shape)}" for offer in layout.action_info
    ]
    lines += [f"  {name}: not an array, ignored" for name in plan.source.ignored]
    lines += ["", "Settings"]
    for setting in plan.settings.origins:
        origin = " (default)" if setting.configured is None else ""
        lines += [f"  {setting.key}: {setting.effective:,}{origin}"]
    for device, offered in plan.memory.items():
        here = [expense for expense in plan.budget if expense.device == device]
        total = size_text(sum(expense.nbytes for expense in here))
        title = "Disk budget" if device == DISK else f"Memory budget on {device}"
        lines += ["", f"{title}: {total} of {size_text(offered)}"]
        lines += [f"  {e.name:<20}{size_text(e.nbytes):>12}  {e.key}" for e in here]
    return "\n".join(lines)
