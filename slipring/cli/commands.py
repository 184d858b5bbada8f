"""What each of `slipring`'s commands does. Only those that need torch import it."""

import contextlib
import importlib.util
import json
import sys
from argparse import Namespace
from pathlib import Path

from slipring.configs import ConfigError
from slipring.envs.groups.protocol import ProtocolError
from slipring.health.files import NotARunError, describe, read_status
from slipring.health.text import figure, printable


class UsageError(ValueError):
    pass


def run(arguments: Namespace) -> int:
    """Run the command that `arguments` name, and return its exit code."""
    commands = {
        "status": _status,
        "eval": _eval,
        "export": _export,
        "plot": _plot,
        "doctor": _doctor,
    }
    try:
        return commands[arguments.command](arguments)
    except (ConfigError, NotARunError, UsageError, ProtocolError, RuntimeError, OSError) as error:
        print(printable(f"slipring {arguments.command}: {error}"), file=sys.stderr)
        return 2 if isinstance(error, ConfigError | NotARunError | UsageError) else 1


def _need(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(f"this needs Slipring's [{extra}] extra")


def _check_out(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}")
    path.parent.mkdir(parents=True, exist_ok=True)


def _check_run(run_dir: Path) -> None:
    """Checkpoints need no other file of the run."""
    if not (run_dir / "checkpoints").is_dir():
        describe(run_dir)


def _status(arguments: Namespace) -> int:
    health = read_status(arguments.run_dir)
    if arguments.json:
        print(json.dumps(health, indent=1))
    else:
        from rich.console import Console

        from slipring.health.view import render

        console = Console()
        console.print(render(health, console.width))
    return 0 if health["status"] in ("running", "completed") else 1


def _eval(arguments: Namespace) -> int:
    _check_run(arguments.run_dir)
    if arguments.episodes == 0:
        raise UsageError("--episodes must be at least 1")
    if arguments.video:
        _need("video", "imageio", "imageio_ffmpeg")
        _check_out(arguments.video, ".mp4", ".gif")
    from slipring.tools.evaluate_run import evaluate

    names = ("checkpoint", "episodes", "overrides", "seed", "video")
    keys = {name: getattr(arguments, name) for name in names}
    # What an environment prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        score = evaluate(arguments.run_dir, **keys)
    words = f"return {figure(score['mean_return'])} ± {figure(score['std_return'])}"
    if score["success_rate"] is not None:
        words += f" and success {score['success_rate']:.0%}"
    words += f" over {len(score['returns'])} episodes of {score['mean_length']:,.0f} steps"
    words += f", after {score['env_steps']:,} steps of training"
    if score["episodes_dropped"]:
        words += f"; {score['episodes_dropped']} more had a bad step, and were dropped"
    for name, mean in score["final_info"].items():
        words += f"\n  final {name}: {figure(mean)}"
    print(json.dumps(score, indent=1) if arguments.json else printable(words))
    return 0


def _export(arguments: Namespace) -> int:
    _check_run(arguments.run_dir)
    _need("onnx", "onnx", "onnxruntime", "onnxscript")
    _check_out(out := arguments.out or arguments.run_dir / "policy.onnx", ".onnx")
    from slipring.tools.export import export

    result = export(
        arguments.run_dir,
        out,
        checkpoint=arguments.checkpoint,
        raw=arguments.raw,
        opset=arguments.opset,
    )
    agreement = f"onnxruntime agrees with the policy to {result['difference']:.1e}"
    lines = [f"Wrote {out} in opset {result['opset']}; {agreement}."]
    for entry in result["inputs"]:
        lines += [f"  {entry['name']}: {entry['dtype']}[{', '.join(map(str, entry['shape']))}]"]
    print(printable("\n".join(lines)))
    return 0


def _plot(arguments: Namespace) -> int:
    _need("plot", "matplotlib")
    _check_out(arguments.out, ".png", ".svg", ".pdf")
    from slipring.tools.plots import plot_runs

    plot_runs(arguments.run_dir, arguments.metric, arguments.out)
    print(printable(f"Wrote {arguments.out}"))
    return 0


def _doctor(arguments: Namespace) -> int:
    from slipring.configs.loader import blame
    from slipring.runtime import plan
    from slipring.runtime.budget import Budget
    from slipring.storage.run_config import load_run_config
    from slipring.tools import doctor

    if arguments.overrides and not arguments.config:
        raise UsageError("key=value needs --config")

    def show(finding: doctor.Finding) -> str:
        print(printable(f"{finding.grade:<6}{finding.subject:<11}{finding.text}"), flush=True)
        return finding.grade

    grades = [*map(show, doctor.examine_machine())]
    if arguments.config:
        with blame(arguments.config, arguments.overrides):
            planned = plan.make_plan(load_run_config(arguments.config, arguments.overrides))
            Budget(planned).check()
        grades += map(show, doctor.examine_env(planned))
    return int(doctor.FAULT in grades)
