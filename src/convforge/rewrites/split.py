"""A split sum: with few pixels and a long sum, the tiles alone would leave most processors idle.

Slices of the sum become groups, and a second kernel adds their results in a fixed order.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common.arguments import CHANNELS
from ..kernels.common.sums import add_up
from ..kernels.cost import SPLIT_SECONDS
from ..kernels.family import PlanBuilder, cdiv
from ..problem.conv import ConvProblem
from ..problem.expression import ElementwiseProblem
from ..problem.geometry import Direction
from ..problem.strided import Strided
from ..runtime.device import Device
from .rewrite import Rewrite, channels_last, pass_seconds, summing_into

# Pixels and columns, for each of which it tries to fill one wave.
_TILES = ((128, 256), (128, 128), (128, 64), (64, 64))
_STEP_BYTES = 128
_LEAST_BYTES = 512  # of a slice's sum


def _sliced(tensor: Strided, axis: int, count: int) -> Strided:
    sizes, length = [count, *tensor.sizes[1:]], tensor.sizes[axis] // count
    sizes[axis] = length
    return replace(tensor, sizes=tuple(sizes), strides=(length * tensor.strides[axis], *tensor.strides[1:]))


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem, axis: int, count: int) -> Iterator[ConvProblem]:
    view, order = functools.partial(_sliced, axis=axis, count=count), channels_last(len(problem.sizes))
    window = tuple(
        replace(each, input=each.input // count, filter=each.filter // count) if 3 + i == axis else each
        for i, each in enumerate(problem.window)
    )
    partial = builder.scratch(problem.accumulator, (count, *problem.sizes[1:]), order)
    yield replace(summing_into(problem, partial), window=window, a=problem.a.mapped(view), b=problem.b.mapped(view))
    add_up(builder, partial, count, order, ElementwiseProblem(problem.sizes, problem.epilogue, problem.results))


def _units(problem: ConvProblem) -> dict[int, int]:
    """The axes that can be cut, and into how many pieces: the channels, and those that the filter covers whole."""
    steps, rest = divmod(problem.depth * problem.dtype.itemsize, _STEP_BYTES)
    units = {CHANNELS: 1 if rest else steps}
    for i, axis in enumerate(problem.window if problem.direction is Direction.FORWARD else ()):
        if (axis.input, axis.span, axis.left, axis.output) == (axis.filter, axis.filter, 0, 1):
            units[3 + i] = axis.filter
    return units


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite]:
    if problem.direction is Direction.BACKWARD_WEIGHT or problem.groups > 1 or problem.blocks:
        return []
    pixels, units = math.prod(problem.sizes) // problem.columns, _units(problem)
    longest = problem.depth * problem.dtype.itemsize * problem.taps * problem.pixels // pixels // _LEAST_BYTES
    cuts = set()
    for rows, columns in _TILES:
        most = min(device.processors // (cdiv(pixels, rows) * cdiv(problem.columns, columns)), longest)
        even = ((count, axis) for axis in units for count in range(2, most + 1) if units[axis] % count == 0)
        cuts.add(max(even, default=(1, CHANNELS)))
    each = pass_seconds(math.prod(problem.sizes) * problem.accumulator.itemsize, device)
    return [
        Rewrite(
            "{}_split",
            functools.partial(_around, problem=problem, axis=axis, count=count),
            seconds=SPLIT_SECONDS + count * each,
            by_size=True,
        )
        for count, axis in sorted(cuts)
        if count > 1
    ]
