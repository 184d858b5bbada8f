"""Float32 matrix products, rewritten into the shapes at which a CPU's BLAS is fast.

MKL fills a result in tiles of 16 columns. It takes up to four times as long over a narrower result,
and up to half as long again over one whose last tile is ragged.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
TILE = 16
# A product of fewer multiplications takes less time than a copy of its operand would.
LEAST_WORK = 2**17


def run_tiled(operation: Any, args: Any, kwargs: Any) -> Any:
    """The result of one of torch's operations, by an equal product if that is faster."""
    # Contiguous, as a caller that takes a view expects.
    if operation in (aten.mm.default, aten.bmm.default) and _is_ragged(*args):
        return _product(*args).contiguous()
    if operation is aten.addmm.default and not kwargs and _is_ragged(*args[1:]):
        return _product(*args[1:]).contiguous() + args[0]
    return operation(*args, **kwargs)


def _is_ragged(left: Tensor, right: Tensor) -> bool:
    rows, (depth, columns) = left.shape[-2], right.shape[-2:]
    if left.dtype != torch.float32 or min(rows, depth, columns) == 1:
        return False
    return columns % TILE != 0


def _product(left: Tensor, right: Tensor) -> Tensor:
    rows, columns = left.shape[-2], right.shape[-1]
    multiply = torch.mm if left.ndim == 2 else torch.bmm
    if columns < 2 * TILE <= rows:
        return multiply(right.mT, left.mT).mT
    # Half a tile costs little.
    extra = -columns % (TILE // 2)
    if extra == 0 or left.numel() * columns < LEAST_WORK:
        return multiply(left, right)
    # In the order of its memory, so that the copy need not transpose it.
    by_columns = right.stride(-1) != 1
    wider = _padded(right.mT, -2, extra).mT if by_columns else _padded(right, -1, extra)
    return multiply(left, wider)[..., :columns]


def _padded(tensor: Tensor, dim: int, extra: int) -> Tensor:
    """Joined to zeros, since Inductor's own padding tests every index."""
    shape = list(tensor.shape)
    shape[dim] = extra
    return torch.cat([tensor, tensor.new_zeros(shape)], dim)
