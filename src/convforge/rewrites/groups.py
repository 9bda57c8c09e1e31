"""Narrow groups are merged into wider ones, whose filter is block-diagonal.

Even a 32-wide tile that holds eight groups of four keeps the tensor cores ahead of memory.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common import elementwise
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.filters import block_diagonal
from ..kernels.cost import PASS_SECONDS
from ..kernels.family import PlanBuilder, cdiv
from ..problem.conv import ConvProblem
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided
from ..runtime.device import Device
from .rewrite import Rewrite, finishing, seen_as, sum_type, summing_into

_MAX_WIDTH = 128
_TAP_TILE, _WEIGHT_TILE = 32, 64  # the narrowest that run well


def adjacent(tensor: Strided) -> bool:
    """Whether each group's channels carry on where the last group's end."""
    return tensor.sizes[CHANNELS] == 1 or tensor.strides[0] == tensor.strides[CHANNELS] * tensor.sizes[CHANNELS]


def _count(problem: ConvProblem) -> int:
    """How many groups to merge for the least work, such that each merged group starts on a vector."""
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    depth, width = problem.depth, problem.sizes[1 if weight else CHANNELS]
    whole = weight or all((0 in r.summed) == (CHANNELS in r.summed) for r in problem.results)
    most = max(_MAX_WIDTH // max(depth, width), 1) if whole and all(map(adjacent, problem.images)) else 1
    size, tile = problem.dtype.itemsize, _WEIGHT_TILE if weight else _TAP_TILE

    def fits(n: int) -> bool:
        aligned = n * depth * size % VECTOR_BYTES == 0 and (not weight or n * width * size % VECTOR_BYTES == 0)
        return problem.groups % n == 0 and (aligned or n == problem.groups)

    def work(n: int) -> tuple[float, int]:
        return cdiv(n * depth, tile) * cdiv(n * width, tile) / n, -n

    return min(filter(fits, range(1, most + 1)), key=work, default=1)


def _merged(tensor: Strided, n: int) -> Strided:
    groups, images, channels, *spatial = tensor.sizes
    if groups == 1:  # a sum over groups and channels
        return tensor
    across, along, step, *rest = tensor.strides
    sizes = (groups // n, images, channels * n, *spatial)
    return replace(tensor, sizes=sizes, strides=(across * n, along, step if channels > 1 else across, *rest))


def _apart(tensor: Strided, n: int) -> Strided:
    """With an axis for the merged groups, and one for the groups in each."""
    (groups, *sizes), (step, *strides) = tensor.sizes, tensor.strides
    return replace(tensor, sizes=(cdiv(groups, n), min(groups, n), *sizes), strides=(step * n, step, *strides))


@contextmanager
def merged(builder: PlanBuilder, problem: ConvProblem, n: int) -> Iterator[ConvProblem]:
    view = functools.partial(_merged, n=n)
    if problem.direction is not Direction.BACKWARD_WEIGHT:
        size = problem.dtype.itemsize
        step = (32 if n * problem.depth * size <= 32 else 64) // size
        filters = block_diagonal(builder, problem.b, n, _TAP_TILE, step)
        yield replace(
            seen_as(problem, view), a=problem.a.mapped(view), b=filters, blocks=(problem.depth, problem.columns)
        )
        return
    groups, rows, columns, *window = problem.sizes
    total = builder.scratch(
        sum_type(problem), (groups // n, n * rows, n * columns, *window), channels_last(len(problem.sizes))
    )
    yield replace(
        summing_into(problem, total), a=problem.a.mapped(view), b=problem.b.mapped(view), blocks=(columns, rows)
    )
    given = seen_as(
        problem, functools.partial(_apart, n=n), [(0, 1), *((axis + 1,) for axis in range(1, len(problem.sizes)))]
    )
    across, down, along, *taps = total.strides
    diagonal = replace(total, sizes=given.sizes, strides=(across, rows * down + columns * along, down, along, *taps))
    elementwise.launch(builder, finishing(given, diagonal), "repack")


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite]:
    """Its candidates keep their names, so each takes the place of the same tile over single groups if it is cheaper."""
    if (n := _count(problem)) == 1:
        return []
    return [Rewrite("{}", functools.partial(merged, problem=problem, n=n), seconds=PASS_SECONDS)]
