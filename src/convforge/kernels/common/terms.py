"""A result's sum, term by term, straight from the definition. It shares no geometry with the tap loop."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.device import Device
from . import arguments
from .access import Hook, all_inside, divide, read_factor, unpad, unravel


class Slide(NamedTuple):
    source: Any  # length of `a`
    stride: Any
    dilation: Any
    left: Any
    border: Any


class Terms(NamedTuple):
    a: Hook
    b: Hook
    window: Any
    count: Any  # of filter taps, or for backward weight of output pixels
    sizes: Any
    depth: Any  # channels, or for backward weight images
    blocks: Any  # divisors: the depth and the columns of one of several merged groups; or None
    direction: tl.constexpr


def loops(problem: ConvProblem) -> tuple[tuple[int, ...], int]:
    """Lengths of the sum's spatial axes, and of its other axis."""
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    return problem.b.tensor.sizes[3:], problem.batch if weight else problem.depth


def terms(problem: ConvProblem, device: Device, blocks: tuple[int, int] | None = None) -> Terms:
    spatial, depth = loops(problem)
    window = tuple(
        Slide(length, axis.stride, axis.dilation, axis.left, arguments.border(axis))
        for length, axis in zip(problem.a.tensor.sizes[3:], problem.window, strict=True)
    )
    return Terms(
        arguments.factor_hook(problem.a, device, None),
        arguments.factor_hook(problem.b, device, None),
        window,
        math.prod(spatial),
        tuple(map(arguments.divisor, spatial)),
        depth,
        blocks and tuple(map(arguments.divisor, blocks)),
        tl.constexpr(problem.direction.name),
    )


@triton.jit
def _source(axis: Slide, result: tl.tensor, term: tl.tensor, DIRECTION: tl.constexpr) -> tl.tuple:
    """Where in `a` one term of one result's sum lies, and whether it exists."""
    exists = True
    if DIRECTION == "BACKWARD_DATA":
        distance = result + axis.left - term * axis.dilation
        at = distance // axis.stride
        exists = at * axis.stride == distance
    else:
        if DIRECTION == "FORWARD":
            at = result * axis.stride + term * axis.dilation
        else:
            at = term * axis.stride + result * axis.dilation
        at = at - axis.left if axis.border is None else unpad(at, axis.border)
    return at, exists & (at >= 0) & (at < axis.source)


@triton.jit
def add_terms(sum: Terms, total: tl.tensor, index: tl.tuple, inside: tl.tuple) -> tl.tensor:
    """`total` plus the sum of the results at `index`. Only the first three of `inside` matter."""
    for term in range(sum.count):
        spot = unravel(tl.cast(term, tl.int32), sum.sizes)
        source, a_inside, b_inside = (), (True, inside[1], True), (True, inside[2], True)
        for i in tl.static_range(len(sum.window)):
            at, exists = _source(sum.window[i], index[3 + i], spot[i], sum.direction)
            source, a_inside, b_inside = source + (at,), a_inside + (exists,), b_inside + (True,)
        for step in range(sum.depth):
            j, counts = tl.cast(step, tl.int32), all_inside(a_inside)
            if sum.direction == "BACKWARD_WEIGHT":
                left = read_factor(sum.a, (index[0], j, index[2]) + source, a_inside)
                right = read_factor(sum.b, (index[0], j, index[1]) + spot, b_inside)
            else:
                left = read_factor(sum.a, (index[0], index[1], j) + source, a_inside)
                right = read_factor(sum.b, (index[0], index[2], j) + spot, b_inside)
            if sum.blocks is not None:
                counts &= divide(j, sum.blocks[0])[0] == divide(index[2], sum.blocks[1])[0]
            total += tl.where(counts, _widened(left).to(total.dtype) * _widened(right).to(total.dtype), 0)
    return total


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float32) if value.dtype.is_fp8() else value


@triton.jit
def is_spoilt(tile: tl.tensor) -> tl.tensor:
    """Zero times NaN is NaN, so a tile that was multiplied by zeros of our own must be summed again unless finite."""
    zeros = tile * 0.0
    for axis in tl.static_range(len(tile.shape) - 1, -1, -1):
        zeros = tl.sum(zeros, axis)
    return zeros != 0.0


@triton.jit
def repaired(sum: Terms, tile: tl.tensor, index: tl.tuple, inside: tl.tuple) -> tl.tensor:
    if is_spoilt(tile):
        tile = add_terms(sum, tl.where(False, tile, 0.0), index, inside)
    return tile
