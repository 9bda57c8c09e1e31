"""A copy of a filter that fills whole tiles, with any merged groups on its diagonal."""

import math

import triton
import triton.language as tl

from ...problem.conv import Operand
from ...runtime.steps import Launch
from ..family import PlanBuilder, cdiv
from . import arguments
from .access import Divisor, Hook, Target, await_inputs, divide, read_factor, store, unravel

_LANES = 256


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
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    digits = unravel(tl.minimum(lane, size - 1), sizes)
    own, column = divide(digits[1], columns)
    other, channel = divide(digits[-1], depth)
    index = (digits[0] * merged + own, column, channel) + digits[2:-1]
    value = read_factor(source, index, [(own == other) & (own < merged) for _ in index])
    store(target, value, (digits[0], digits[1], digits[-1]) + digits[2:-1], [lane < size for _ in index], None)


def block_diagonal(builder: PlanBuilder, filters: Operand, n: int, width: int, step: int) -> Operand:
    """The filter of `n` merged groups, padded with zeros to whole tiles: TMA is slow to make its own."""
    groups, columns, depth, *window = filters.tensor.sizes
    sizes = (groups // n, cdiv(n * columns, width) * width, cdiv(n * depth, step) * step, *window)
    order = arguments.channels_last(len(sizes))
    spread = builder.scratch(filters.tensor.dtype, sizes, order)
    args = (
        arguments.factor_hook(filters, builder.device, None),
        arguments.target(spread, builder.device, None),
        math.prod(sizes),
        tuple(arguments.divisor(sizes[axis]) for axis in order),
        n,
        arguments.divisor(columns),
        arguments.divisor(depth),
        *map(tl.constexpr, (_LANES, builder.device.overlaps_launches)),
    )
    label = "prologue" if filters.prologue else "repack"
    builder.steps.append(Launch(label, spread_filter, cdiv(math.prod(sizes), _LANES), args, {"num_warps": 4}))
    return Operand(spread)
