"""The naive family: one lane for each result, and the definition of a convolution as its loop.

It shares no geometry with the tiled kernels, so it is the oracle for problems too large for the
CPU. It also runs layers with too few channels in a group to fill a matrix tile.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..problem.conv import ConvProblem
from ..problem.geometry import Direction
from ..problem.strided import memory_order
from ..runtime.device import Device
from ..runtime.steps import Integer, Launch
from .common import arguments
from .common.access import Hook, all_inside, await_inputs, finish, read_factor, unpad, unravel
from .common.emit import TRITON_TYPES
from .common.sums import routed
from .family import Offer, Recipe, Refusal, cdiv

LANES = 256
# Rough figures for one processor; they only need to rank this family against the others.
_SECONDS_PER_PRODUCT = 1e-10
_LOOP_SECONDS = 2e-7


class Slide(NamedTuple):
    source: Any  # length of `a`
    stride: Any
    dilation: Any
    left: Any
    border: Any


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
def naive_conv(
    a: Hook,
    b: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    window: tl.tuple,
    size: tl.tensor,
    sizes: tl.tuple,
    digit_of: tl.tuple,
    terms: tl.tensor,
    term_sizes: tl.tuple,
    depth: tl.tensor,
    DIRECTION: tl.constexpr,
    SUM: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program = tl.program_id(0).to(tl.int64) if sizes[0].magic is None else tl.program_id(0)
    lane = program * LANES + tl.arange(0, LANES)
    digits = unravel(tl.minimum(lane, size - 1), sizes)  # spare lanes repeat the last result
    index = [digits[position] for position in digit_of]

    total = tl.zeros([LANES], SUM)
    for term in range(terms):  # filter taps, or for backward weight output pixels
        spot = unravel(tl.cast(term, tl.int32), term_sizes)
        source, inside, everywhere = (), (True, True, True), (True, True, True)
        for i in tl.static_range(len(window)):
            at, exists = _source(window[i], index[3 + i], spot[i], DIRECTION)
            source, inside, everywhere = source + (at,), inside + (exists,), everywhere + (True,)
        for step in range(depth):  # channels, or for backward weight images
            j = tl.cast(step, tl.int32)
            if DIRECTION == "BACKWARD_WEIGHT":
                left = read_factor(a, (index[0], j, index[2]) + source, inside)
                right = read_factor(b, (index[0], j, index[1]) + spot, everywhere)
            else:
                left = read_factor(a, (index[0], index[1], j) + source, inside)
                right = read_factor(b, (index[0], index[2], j) + spot, everywhere)
            total += tl.where(all_inside(inside), left.to(ACCUMULATOR).to(SUM) * right.to(ACCUMULATOR).to(SUM), 0)
    finish(epilogue, targets, (total.to(ACCUMULATOR),), index, [lane < size for _ in index], index)


def _loops(problem: ConvProblem) -> tuple[tuple[int, ...], int]:
    """Lengths of the sum's spatial axes, and of its other axis."""
    sizes = problem.b.tensor.sizes
    return sizes[3:], sizes[1 if problem.direction is Direction.BACKWARD_WEIGHT else 2]


def _build(recipe: Recipe, problem: ConvProblem) -> None:
    device, size = recipe.device, math.prod(problem.sizes)
    wide = size > 2**31 - LANES
    order = memory_order(problem.results[0].tensor.strides)
    terms, depth = _loops(problem)
    # One lane adds a whole batch in sequence, which is too long a chain for fp32.
    long_sum = problem.direction is Direction.BACKWARD_WEIGHT and problem.accumulator == torch.float32
    window = tuple(
        Slide(length, axis.stride, axis.dilation, axis.left, arguments.border(axis))
        for length, axis in zip(problem.a.tensor.sizes[3:], problem.window, strict=True)
    )
    constants = (
        problem.direction.name,
        TRITON_TYPES[torch.float64 if long_sum else problem.accumulator],
        TRITON_TYPES[problem.accumulator],
        LANES,
        device.overlaps_launches,
    )
    with routed(recipe, problem.sizes, problem.results, vector_axis=None) as targets:
        args = (
            arguments.factor_hook(problem.a, device, None),
            arguments.factor_hook(problem.b, device, None),
            arguments.epilogue_hook(problem.epilogue, device, None),
            targets,
            window,
            Integer(size, wide=wide),
            tuple(arguments.divisor(problem.sizes[axis], wide) for axis in order),
            tuple(tl.constexpr(order.index(axis)) for axis in range(len(order))),
            math.prod(terms),
            tuple(map(arguments.divisor, terms)),
            depth,
            *map(tl.constexpr, constants),
        )
        recipe.steps.append(Launch("naive", naive_conv, cdiv(size, LANES), args, {"num_warps": 4}))


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    terms, depth = _loops(problem)
    if math.prod(terms) >= 2**31:
        return [Refusal("naive", "it counts the pixels of an image in 32 bits")]
    rate = problem.flops_per_pixel / 2 * _SECONDS_PER_PRODUCT / device.processors
    if problem.direction is Direction.BACKWARD_DATA:  # it tries every tap at every input position
        rate *= math.prod(axis.stride for axis in problem.window)
    if problem.direction is Direction.BACKWARD_WEIGHT:  # the sum is not split
        rate = max(rate, _LOOP_SECONDS)
    seconds = max(rate * problem.pixels, math.prod(terms) * depth * _LOOP_SECONDS)
    return [Offer("naive", lambda recipe: _build(recipe, problem), seconds, rate)]
