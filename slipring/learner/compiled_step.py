"""The calls that make an update: eager at first, then compiled and captured where that works."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from slipring.compiling.binding import Arguments, Function, bind
from slipring.compiling.compiler import Builds, Calls, compile_calls
from slipring.compiling.cuda import capture
from slipring.compiling.side_thread import SideThread
from slipring.compiling.verification import Call, restoring, step_down, verify
from slipring.data.tensors import Tensors


class CompiledStep:
    """A function bound to tensors that keep their addresses. `run` is its fastest form so far."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self.function, self.tensors = bind(function, arguments)
        self.eager: Call = partial(self.function, *self.tensors)
        self.run: Call = self.eager


@dataclass(frozen=True, kw_only=True)
class StepCompiler:
    """The compiler of an update's `steps`, which keeps only forms that agree with eager."""

    steps: Sequence[CompiledStep]
    # All that a step or `randomize` may change.
    tensors: Tensors
    # Makes up inputs.
    randomize: Callable[[], None]
    # The context in which the steps run.
    kernels: Callable[[], AbstractContextManager[Any]]
    # Whether something holds for every learner, since all must go on making the same calls.
    unanimous: Callable[[bool], bool]
    # None keeps each step in one piece.
    side: SideThread | None

    def start_builds(self) -> Builds | None:
        """On a CPU, begin what `speed_up` waits for. None leaves that to report a failure."""
        with suppress(Exception), restoring(self.tensors):
            return Builds(self._calls(), background=True, side=self.side)
        return None

    def speed_up(
        self, warn: Callable[[str], None], builds: Builds | None, *, must_compile: bool
    ) -> str:
        """Compile, and on a GPU capture. Returns the resulting form. No tensor is left changed."""
        on_gpu, forms = self.steps[0].tensors[0].is_cuda, []
        if error := self._adopt(partial(self._compiled, builds)):
            if must_compile:
                raise error
            instead = "the eager one is captured" if on_gpu else "it runs eagerly"
            warn(step_down(error, "Compiling the update", instead))
        else:
            forms.append("compiled")
        if on_gpu:
            if error := self._adopt(lambda: [capture(step.run) for step in self.steps]):
                instead = "it runs eagerly, with no CUDA graph"
                warn(step_down(error, "Capturing the update", instead))
            else:
                forms.append("captured")
        return " and ".join(forms) or "eager"

    def _calls(self) -> Calls:
        return [(step.function, step.tensors) for step in self.steps]

    def _compiled(self, builds: Builds | None) -> list[Call]:
        runs = builds.load() if builds else compile_calls(self._calls(), self.side)
        return [partial(run, list(s.tensors)) for run, s in zip(runs, self.steps, strict=True)]

    def _adopt(self, make: Callable[[], list[Call]]) -> Exception | None:
        """Run the calls that `make` gives from now on, or return why not."""
        runs: list[Call] = []

        def check(index: int) -> None:
            verify(runs[index], self.steps[index].eager, self.tensors, self.randomize)

        checks = [partial(check, index) for index in range(len(self.steps))]
        stages: list[Callable[[], None]] = [lambda: runs.extend(make()), *checks]
        for stage in stages:
            failure = None
            try:
                with restoring(self.tensors), self.kernels():
                    stage()
            except Exception as error:
                failure = error
            if not self.unanimous(failure is None):
                return failure or RuntimeError("another learner failed")
        for step, run in zip(self.steps, runs, strict=True):
            step.run = run
        return None
