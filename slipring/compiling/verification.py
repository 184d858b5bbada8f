"""The check that a compiled or captured function computes what the eager one does."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from slipring.compiling.torch_internals import MissingInternalError

# Takes no arguments, may change tensors in place, and returns any new ones.
Call = Callable[[], Sequence[Tensor]]

# How far two results may differ, as a share of what the call changed. A compiler keeps float32
# where eager code rounds to bfloat16, which moves a gradient by a few percent.
TOLERANCE = 0.2
# And as a share of the values themselves, or of one if they are smaller.
ROUNDING = 1e-5
TRIALS = 2


class DisagreementError(ArithmeticError):
    """A compiled or captured function gave another result than the eager one."""


def verify(
    call: Call,
    eager: Call,
    tensors: Mapping[str, Tensor],
    randomize: Callable[[], None] = lambda: None,
) -> None:
    """Check a fast `call` against its `eager` form.

    Raises `DisagreementError` unless both return the same, and do the same to `tensors`.
    `randomize` gives each trial new inputs. A sum that happens to cancel can differ by any share of
    itself, so only a tensor that is wrong in every trial counts. Nothing is left changed.
    """
    wrong = []
    for _ in range(TRIALS):
        with restoring(tensors):
            randomize()
            ours, theirs = _outcome(call, tensors), _outcome(eager, tensors)
            wrong.append([n for n in theirs if _differs(ours[n], theirs[n], tensors.get(n))])
    if names := [name for name in wrong[0] if all(name in trial for trial in wrong)]:
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        raise DisagreementError(f"it disagrees with eager PyTorch on {names[0]}{others}")


@contextlib.contextmanager
def restoring(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put the tensors' values back afterwards, and the state of torch's global generators."""
    before = [(tensor, tensor.clone()) for tensor in tensors.values()]
    with torch.random.fork_rng({tensor.device.index for tensor, _ in before if tensor.is_cuda}):
        try:
            yield
        finally:
            for tensor, values in before:
                tensor.copy_(values)


def _outcome(call: Call, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with restoring(tensors):
        results = {f"result {index}": result for index, result in enumerate(call())}
        return {name: tensor.clone() for name, tensor in {**results, **tensors}.items()}


def _differs(ours: Tensor, theirs: Tensor, before: Tensor | None) -> bool:
    if torch.equal(ours, theirs):
        return False
    finite = theirs.isfinite()
    ours, theirs = ours[finite].double(), theirs[finite].double()
    change = theirs if before is None else theirs - before[finite].double().nan_to_num(0, 0, 0)
    allowed = TOLERANCE * change.norm() + ROUNDING * theirs.abs().clamp(min=1).norm()
    return not bool((ours - theirs).norm() <= allowed)


def step_down(error: Exception, failed: str, instead: str) -> str:
    """Log the traceback, and return the sentence that tells the user what runs now."""
    traceback.print_exception(error)
    plain = isinstance(error, DisagreementError | MissingInternalError)
    cause = str(error) if plain else "the log says why"
    return f"{failed} failed ({cause}), so {instead}."
