"""Backward weight has few results and a long sum, so the sum is cut into slices that run side by side."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.expression import ElementwiseProblem, Expression, Fused, Result
from ..family import SPARE_WORKSPACE, PlanBuilder, cdiv
from . import arguments
from .access import Hook
from .sums import add_up, routed


class Split(NamedTuple):
    boxes: Any  # of pixels, in all
    per_slice: Any


@triton.jit
def slice_of(split: Split, number: tl.tensor) -> tl.tuple:
    """The first box of a slice, and how many it has."""
    first = number * split.per_slice
    return first, tl.minimum(split.per_slice, split.boxes - first)


def slice_bytes(problem: ConvProblem) -> int:
    return math.prod(problem.sizes) * problem.accumulator.itemsize


def choices(problem: ConvProblem, boxes: int, most: int) -> list[int]:
    """Numbers of slices that leave none empty and keep the workspace small."""
    if problem.slices:
        return [cdiv(boxes, cdiv(boxes, problem.slices))]
    most = min(most, boxes, max(SPARE_WORKSPACE // slice_bytes(problem), 1))
    return sorted({cdiv(boxes, cdiv(boxes, slices)) for slices in range(1, most + 1)})


@contextmanager
def sliced(builder: PlanBuilder, problem: ConvProblem, slices: int) -> Iterator[tuple[Hook, tuple[Any, ...]]]:
    """The epilogue and targets for a kernel that indexes its results as [slice * G + g, K, C, taps...].

    With several slices it only stores sums, and the problem's epilogue runs once they are added.
    """
    epilogue, results, sizes = problem.epilogue, problem.results, problem.sizes
    order = arguments.channels_last(len(sizes))
    if slices > 1:
        sizes = (slices * problem.groups, *sizes[1:])
        partial = builder.scratch(problem.accumulator, sizes, order)
        epilogue, results = Fused(Expression.identity(problem.accumulator)), (Result(partial),)
    with routed(builder, sizes, results) as targets:
        yield arguments.epilogue_hook(epilogue, builder.device), targets
    if slices > 1:
        add_up(builder, partial, slices, order, ElementwiseProblem(problem.sizes, problem.epilogue, problem.results))
