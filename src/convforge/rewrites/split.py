"""A split sum: with few pixels and a long sum, the tiles alone would leave most processors idle.

Slices of the sum become groups, and a second kernel adds their results in a fixed order.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.staging import detoured, scattered
from ..kernels.common.sums import add_up
from ..kernels.cost import PASS_SECONDS, SPLIT_SECONDS
from ..kernels.family import PlanBuilder, cdiv
from ..problem.conv import ConvProblem
from ..problem.expression import ElementwiseProblem
from ..problem.geometry import Direction
from ..problem.strided import SECTOR_BYTES, Strided
from ..runtime.device import Device
from .rewrite import Rewrite, pass_seconds, summing_into

# Pixels and columns, for each of which it tries to fill one wave.
_TILES = ((128, 256), (128, 128), (128, 64), (64, 64))
_STEP_BYTES = 128
_LEAST_BYTES = 512  # of a slice's sum
_FEW_RESULTS = 1 << 16  # that take less time to scatter than one more launch would


def _sliced(tensor: Strided, axis: int, count: int) -> Strided:
    sizes, length = [count, *tensor.sizes[1:]], tensor.sizes[axis] // count
    sizes[axis] = length
    return replace(tensor, sizes=tuple(sizes), strides=(length * tensor.strides[axis], *tensor.strides[1:]))


def _detours(problem: ConvProblem) -> bool:
    return any(map(scattered, problem.results)) and math.prod(problem.sizes) > _FEW_RESULTS


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem, axis: int, count: int) -> Iterator[ConvProblem]:
    view, order = functools.partial(_sliced, axis=axis, count=count), channels_last(len(problem.sizes))
    window = tuple(
        replace(each, input=each.input // count, filter=each.filter // count) if 3 + i == axis else each
        for i, each in enumerate(problem.window)
    )
    partial = builder.scratch(problem.accumulator, (count, *problem.sizes[1:]), order)
    yield replace(summing_into(problem, partial), window=window, a=problem.a.mapped(view), b=problem.b.mapped(view))
    with detoured(builder, problem, _detours(problem)) as final:
        add_up(builder, partial, count, order, ElementwiseProblem(final.sizes, final.epilogue, final.results))


def _units(problem: ConvProblem, unit_bytes: int) -> dict[int, int]:
    """The axes that can be cut, and into how many pieces: the channels, and those that the filter covers whole."""
    count, rest = divmod(problem.depth * problem.dtype.itemsize, unit_bytes)
    units = {CHANNELS: 1 if rest else count}
    for i, axis in enumerate(problem.window if problem.direction is Direction.FORWARD else ()):
        if (axis.input, axis.span, axis.left, axis.output) == (axis.filter, axis.filter, 0, 1):
            units[3 + i] = axis.filter
    return units


def _cut(problem: ConvProblem, most: int) -> tuple[int, int]:
    """How many slices, and along which axis. Those of whole steps are best, unless they would be far too few."""

    def finest(unit_bytes: int) -> tuple[int, int]:
        units = _units(problem, unit_bytes).items()
        return max(((n, axis) for axis, count in units for n in range(1, most + 1) if count % n == 0), default=(1, 0))

    whole = finest(_STEP_BYTES)
    return whole if 2 * whole[0] > most else max(whole, finest(SECTOR_BYTES))


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite]:
    if problem.direction is Direction.BACKWARD_WEIGHT or problem.groups > 1 or problem.blocks:
        return []
    pixels = math.prod(problem.sizes) // problem.columns
    longest = problem.depth * problem.dtype.itemsize * problem.taps * problem.pixels // pixels // _LEAST_BYTES
    tiles = (cdiv(pixels, rows) * cdiv(problem.columns, columns) for rows, columns in _TILES)
    cuts = {_cut(problem, min(device.processors // count, longest)) for count in tiles}
    each = pass_seconds(math.prod(problem.sizes) * problem.accumulator.itemsize, device)
    return [
        Rewrite(
            "{}_split",
            functools.partial(_around, problem=problem, axis=axis, count=count),
            seconds=SPLIT_SECONDS + count * each + _detours(problem) * (PASS_SECONDS + each),
            by_size=True,
        )
        for count, axis in sorted(cuts)
        if count > 1
    ]
