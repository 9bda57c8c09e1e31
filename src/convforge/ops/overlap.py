"""`out` may be exactly an operand of the epilogue. Any other sharing of memory would be a race."""

import types
from collections.abc import Sequence

import numpy as np
import torch

from ..problem import Problem
from ..problem.expression import ElementwiseProblem
from ..problem.strided import Strided

_MAX_WORK = 100_000  # exact overlap is NP-hard; real slices take a few steps


def require_distinct(out: torch.Tensor) -> None:
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach and out.numel():
            raise ValueError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}; expected no overlap with itself"
            )
        reach += stride * (size - 1)


def _outline(tensor: Strided, address: int) -> np.ndarray:
    """An array over memory that is never read."""
    size = tensor.dtype.itemsize
    strides = tuple(stride * size for stride in tensor.strides)
    interface = {
        "data": (address, True),
        "shape": tensor.sizes,
        "strides": strides,
        "typestr": f"|V{size}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _overlap(a: Strided, a_start: int, b: Strided, b_start: int) -> bool:
    if a_start >= b_start + b.span * b.dtype.itemsize or b_start >= a_start + a.span * a.dtype.itemsize:
        return False
    try:
        return np.shares_memory(_outline(a, a_start), _outline(b, b_start), max_work=_MAX_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def require_apart(problem: Problem, tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor | None]) -> None:
    operands = problem.function.operands if isinstance(problem, ElementwiseProblem) else problem.epilogue.operands
    others = [(tensor, tensors[tensor.slot].data_ptr() + tensor.offset, True) for tensor in operands]
    if not isinstance(problem, ElementwiseProblem):
        others += [(tensor, tensors[tensor.slot].data_ptr() + tensor.offset, False) for tensor in problem.factors]
    for target, out in zip(problem.written, outs, strict=False):
        if out is None or out.is_meta:  # which has no address
            continue
        start = out.data_ptr()
        for other, address, may_coincide in others:
            same = address == start and (other.sizes, other.strides) == (target.sizes, target.strides)
            if may_coincide and same and other.dtype.itemsize == target.dtype.itemsize:
                continue
            if _overlap(target, start, other, address):
                raise ValueError(
                    "out overlaps another tensor of the call; it may only be exactly an operand of the epilogue"
                )
        others.append((target, start, False))
