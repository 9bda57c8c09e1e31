"""Narrow groups are merged into wider ones, whose filter is block-diagonal.

Even a 32-wide tile that holds eight groups of four keeps the tensor cores ahead of memory.
"""

import math
from dataclasses import replace

import triton
import triton.language as tl

from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES, Strided
from ...runtime.steps import Launch
from ..common import arguments
from ..common.access import Divisor, Hook, Target, await_inputs, divide, read_factor, store, unravel
from ..common.arguments import CHANNELS
from ..family import Recipe, cdiv

_MAX_WIDTH = 128
_LANES = 256


def _adjacent(tensor: Strided) -> bool:
    """Whether each group's channels carry on where the last group's end."""
    return tensor.sizes[CHANNELS] == 1 or tensor.strides[0] == tensor.strides[CHANNELS] * tensor.sizes[CHANNELS]


def count(problem: ConvProblem, tile: int) -> int | None:
    """How many groups to merge for the least work in tiles of that width, or None if TMA could start at none."""
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    depth, width = problem.depth, problem.sizes[1 if weight else CHANNELS]
    whole = weight or all((0 in r.summed) == (CHANNELS in r.summed) for r in problem.results)
    most = max(_MAX_WIDTH // max(depth, width), 1) if whole and all(map(_adjacent, problem.images)) else 1
    size = problem.dtype.itemsize

    def fits(n: int) -> bool:
        aligned = n * depth * size % VECTOR_BYTES == 0 and (not weight or n * width * size % VECTOR_BYTES == 0)
        return problem.groups % n == 0 and (aligned or n == problem.groups)

    def work(n: int) -> tuple[float, int]:
        return cdiv(n * depth, tile) * cdiv(n * width, tile) / n, -n

    return min(filter(fits, range(1, most + 1)), key=work, default=None)


def _merged(tensor: Strided, n: int, summed: bool = False) -> Strided:
    groups, images, channels, *spatial = tensor.sizes
    across, along, step, *rest = tensor.strides
    sizes = tensor.sizes if summed else (groups // n, images, channels * n, *spatial)
    return replace(tensor, sizes=sizes, strides=(across * n, along, step if channels > 1 else across, *rest))


def image(operand: Operand, n: int) -> Operand:
    return operand if n == 1 else operand.mapped(lambda tensor: _merged(tensor, n))


def taps(problem: ConvProblem, n: int) -> ConvProblem:
    """A forward or backward-data problem over merged images. The filter is left to `block_diagonal`."""
    if n == 1:
        return problem
    results = tuple(replace(r, tensor=_merged(r.tensor, n, 0 in r.summed)) for r in problem.results)
    groups, images, columns, *spatial = problem.sizes
    sizes = (groups // n, images, columns * n, *spatial)
    return replace(
        problem,
        a=image(problem.a, n),
        sizes=sizes,
        epilogue=problem.epilogue.mapped(lambda tensor: _merged(tensor, n)),
        results=results,
    )


@triton.jit
def spread_filter(
    source: Hook,
    target: Target,
    size: tl.tensor,
    sizes: tl.tuple,
    merged: tl.tensor,
    columns: Divisor,
    depth: Divisor,
    LANES: tl.constexpr,
) -> None:
    await_inputs(True)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    digits = unravel(tl.minimum(lane, size - 1), sizes)
    own, column = divide(digits[1], columns)
    other, channel = divide(digits[-1], depth)
    index = (digits[0] * merged + own, column, channel) + digits[2:-1]
    value = read_factor(source, index, [(own == other) & (own < merged) for _ in index])
    store(target, value, (digits[0], digits[1], digits[-1]) + digits[2:-1], [lane < size for _ in index], None)


def block_diagonal(recipe: Recipe, filters: Operand, n: int, width: int, step: int) -> Operand:
    """The filter of `n` merged groups, padded with zeros to whole tiles: TMA is slow to make its own."""
    groups, columns, depth, *window = filters.tensor.sizes
    sizes = (groups // n, cdiv(n * columns, width) * width, cdiv(n * depth, step) * step, *window)
    order = (0, 1, *range(3, len(sizes)), CHANNELS)
    spread = recipe.scratch(filters.tensor.dtype, sizes, order)
    args = (
        arguments.factor_hook(filters, recipe.device, None),
        arguments.target(spread, recipe.device, None),
        math.prod(sizes),
        tuple(arguments.divisor(sizes[axis]) for axis in order),
        n,
        arguments.divisor(columns),
        arguments.divisor(depth),
        tl.constexpr(_LANES),
    )
    label = "prologue" if filters.prologue else "repack"
    recipe.steps.append(Launch(label, spread_filter, cdiv(math.prod(sizes), _LANES), args, {"num_warps": 4}))
    return Operand(spread)
