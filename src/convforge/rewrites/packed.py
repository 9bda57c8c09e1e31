"""Backward weight with few channels, or channels that fill no vector: neighbouring pixels become channels.

A row of dy then holds n pixels, and a row of x the n strides under them. The wider gradient pairs each of those pixels
with every position of x near it. So it holds the filter's gradient n times over, along a band, and a last pass adds
those. The other sums are dropped, and no zero is ever multiplied.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common import elementwise
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.planes import flattened, is_pointwise
from ..kernels.common.staging import repeated_borders, repeats_input
from ..kernels.cost import PASS_SECONDS
from ..kernels.family import PlanBuilder, Refusal, cdiv
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided
from ..runtime.device import Device
from .rewrite import (
    Rewrite,
    dense_copy,
    finishing,
    in_rows,
    lies_in_rows,
    pass_seconds,
    rows,
    summing_into,
)

_COUNTS = (1, 2, 4, 8, 16)
_TILE, _MAX_WIDTH = 64, 512


def _copies(problem: ConvProblem, n: int) -> tuple[bool, bool]:
    """Of x and of dy."""
    x, dy = problem.a, problem.b
    x_serves = not (x.prologue or repeats_input(problem)) and lies_in_rows(x.tensor, n * problem.window[-1].stride)
    return not x_serves, bool(dy.prologue) or not lies_in_rows(dy.tensor, n)


def _count(problem: ConvProblem) -> int:
    """The n that takes the fewest tiles for a pixel, of those whose rows start on a vector."""
    last, size = problem.window[-1], problem.dtype.itemsize

    def widths(n: int) -> tuple[int, int]:
        return n * problem.sizes[1], n * problem.depth * (last.stride if n > 1 else 1)

    def fits(n: int) -> bool:
        return last.output % n == 0 and all(w <= _MAX_WIDTH and w * size % VECTOR_BYTES == 0 for w in widths(n))

    def tiles(n: int) -> float:
        return math.prod(cdiv(width, _TILE) for width in widths(n)) * (in_rows(last, n) if n > 1 else last).filter / n

    return min(filter(fits, _COUNTS), key=tiles, default=1)


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem, n: int) -> Iterator[ConvProblem]:
    *outer, last = problem.window
    x, dy, rank, row = problem.a.tensor, problem.b.tensor, len(problem.sizes), n * last.stride
    copies_x, copies_dy = _copies(problem, n)
    if copies_x:  # with its padding, which saves a tap
        x = dense_copy(builder, problem.a, problem.depth, repeated_borders(problem.window) | {rank - 1: last}, row)
        last = replace(last, input=last.reach, left=0)
    if copies_dy:
        dy = dense_copy(builder, problem.b, problem.sizes[1], {}, n)
    x, dy, wide = rows(x, row), rows(dy, n), in_rows(last, n)
    sizes = (1, dy.sizes[CHANNELS], x.sizes[CHANNELS], *problem.sizes[3:-1], wide.filter)
    total = builder.scratch(problem.accumulator, sizes, channels_last(rank))
    window = (*(axis.padded() for axis in outer), wide)
    yield replace(summing_into(problem, total), window=window, a=Operand(x), b=Operand(dy))

    def band(i: int) -> Strided:
        position = wide.left * row - last.left + i * last.stride
        offset = (i * problem.sizes[1] * total.strides[1] + position * problem.depth) * total.dtype.itemsize
        strides = (*total.strides[:-1], last.dilation * problem.depth)
        return Strided(total.slot, total.dtype, problem.sizes, strides, total.offset + offset, total.dtype.itemsize)

    elementwise.launch(builder, finishing(problem, *map(band, range(n))), "reduce")


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    if problem.direction is not Direction.BACKWARD_WEIGHT or problem.groups > 1:
        return [Refusal("packed", "it is for backward weight in one group")]
    if is_pointwise(problem):
        problem = flattened(problem, batch=True) or flattened(problem) or problem
    if (n := _count(problem)) == 1:
        return [Refusal("packed", "it is for a few channels, and lines of dy that divide evenly")]
    copies, strides = _copies(problem, n), math.prod(axis.stride for axis in problem.window)
    moved = 2 * (copies[0] * problem.depth * strides + copies[1] * problem.sizes[1]) * problem.dtype.itemsize
    around = functools.partial(_around, problem=problem, n=n)
    return [Rewrite("packed_{}", around, 1 / n, pass_seconds(moved, device), PASS_SECONDS * (1 + sum(copies)))]
