"""Implicit matrix products in plain Triton: masked loads feed `tl.dot`.

Each index is a pair: a tile that the loop does not change, and scalars that it does. So a step only adds one offset to
its addresses, and works out its masks. The channels need none where they are `EVEN`, and so fill their tiles. A tile
may start far out in the padding, so its positions take 64 bits.
"""

import triton
import triton.language as tl

from ..common.access import Hook, await_inputs, finish, read_factor, unravel
from ..common.products import multiply
from ..common.splits import Split, slice_of
from ..common.taps import Schedule, box_offsets, box_origin, count_taps, locate, place
from ..common.terms import Terms, repaired

_NOWHERE = tl.constexpr(-(2**31))  # no tap brings it inside


@triton.jit
def _below(channels: tl.tensor, count: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], 1, tl.int1) if EVEN else channels < count


@triton.jit
def _within(at: tl.tensor, length: tl.tensor) -> tl.tensor:
    return at.to(tl.uint32) < length.to(tl.uint32)


@triton.jit
def tap_gemm(
    a: Hook,
    b: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    schedule: Schedule,
    depth: tl.tensor,
    width: tl.tensor,
    exact: Terms,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EVEN: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Forward and backward data: [pixels] x [channels of the result], summed over taps and channels."""
    await_inputs(OVERLAP)
    tile = locate(schedule, tl.program_id(0))
    rows = tl.arange(0, M)[:, None]
    columns = tile.column * N + tl.arange(0, N)[None, :]
    offsets = box_offsets(schedule.axes, rows)
    images = tile.spans[0].first + offsets[0]

    across, down, zero = tl.arange(0, K)[None, :], tl.arange(0, K)[:, None], tl.cast(0, tl.int32)
    a_tile, b_tile, taps, spots = (tile.group, images, across), (tile.group, columns, down), (zero,), ()
    for i in tl.static_range(1, len(offsets)):
        at = tile.spans[i].source + offsets[i] * schedule.axes[i].step
        spots += (tl.where(images < schedule.axes[0].length, at, _NOWHERE) if i == 1 else at,)
        a_tile, b_tile, taps = a_tile + (at.to(tl.int64),), b_tile + (tile.spans[i].tap,), taps + (zero,)
    # One mask serves the batch and the first axis, unless a prologue's operand may lack that axis.
    batched = True if len(a.operands) == 1 else images < schedule.axes[0].length

    # One flat loop, which Triton can pipeline. `taps` and `channel` turn like an odometer.
    total, channel = tl.zeros([M, N], ACCUMULATOR), zero
    for _step in range(count_taps(tile) * tl.cdiv(depth, K)):
        a_shift, a_inside = (zero, zero, channel * K), (True, batched, _below(across, depth - channel * K, EVEN))
        b_shift, b_inside = a_shift, (True, _below(columns, width, EVEN), _below(down, depth - channel * K, EVEN))
        for i in tl.static_range(1, len(offsets)):
            a_shift += (taps[i] * schedule.axes[i].move.value,)
            a_inside += (_within(spots[i - 1] + a_shift[2 + i], schedule.axes[i].source),)
            b_shift, b_inside = b_shift + (taps[i] * schedule.axes[i].tap_step,), b_inside + (True,)
        left, right = read_factor(a, (a_tile, a_shift), a_inside), read_factor(b, (b_tile, b_shift), b_inside)
        total = multiply(left, right, total, FACTORS)

        carry, turned = 1, ()
        for i in tl.static_range(len(offsets) - 1, -1, -1):
            tap = taps[i] + carry
            carry = (tap == tile.spans[i].count).to(tl.int32)
            turned = (tl.where(carry == 1, 0, tap),) + turned
        taps = turned
        channel += carry
    index, inside, numbers = place(schedule.axes, tile, rows, columns, width, tile.column)
    if exact is not None:
        total = repaired(exact, total, index, inside)
    finish(epilogue, targets, (total,), index, inside, numbers)


@triton.jit
def weight_gemm(
    x: Hook,
    dy: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    axes: tl.tuple,
    split: Split,
    counts: tl.tuple,
    filters: tl.tensor,
    channels: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EVEN: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Backward weight: [channels of dy] x [taps and channels of x], summed over one slice of the pixels."""
    await_inputs(OVERLAP)
    part, group, row_tile, column_tile = unravel(tl.program_id(0), counts)
    columns = column_tile * N + tl.arange(0, N)[None, :]
    rest, channel = columns // channels, columns % channels  # Triton sees which lanes are neighbours in these
    taps = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        taps = (rest % axes[i].taps,) + taps
        rest //= axes[i].taps
    exists = rest == 0
    down, zero = row_tile * M + tl.arange(0, M)[:, None], tl.cast(0, tl.int32)
    # Triton pipelines no load that is then transposed, so the box lies along dy's columns and x's rows.
    in_dy, in_x = box_offsets(axes, tl.arange(0, K)[None, :]), box_offsets(axes, tl.arange(0, K)[:, None])
    dy_tile, x_tile, spots, ends = (group, in_dy[0], down) + in_dy[1:], (group, in_x[0], channel), (), ()
    for i in tl.static_range(1, len(axes)):
        start = taps[i - 1] * axes[i].move.value - axes[i].shift
        at = start + in_x[i] * axes[i].step
        spots, x_tile = spots + (at,), x_tile + (at.to(tl.int64),)
        # x is masked where the box overhangs too: dy is zero there, but zero times NaN is not.
        last = tl.minimum(start + (axes[i].length - 1) * axes[i].step, axes[i].source - 1)
        ends += (tl.where(exists, tl.maximum(last + 1, 0), 0),)

    total = tl.zeros([M, N], ACCUMULATOR)
    first, boxes = slice_of(split, part)
    for step in range(boxes):
        origin = box_origin(axes, first + step)
        images = axes[0].length - origin[0]
        x_shift, x_inside = (zero, origin[0], zero), (True, in_x[0] < images, True)
        dy_shift, dy_inside = x_shift + origin[1:], (True, in_dy[0] < images, _below(down, filters, EVEN))
        for i in tl.static_range(1, len(axes)):
            x_shift += (origin[i] * axes[i].step,)
            x_inside += (_within(spots[i - 1] + x_shift[2 + i], ends[i - 1]),)
            dy_inside += (in_dy[i] < axes[i].length - origin[i],)
        left, right = read_factor(dy, (dy_tile, dy_shift), dy_inside), read_factor(x, (x_tile, x_shift), x_inside)
        total = multiply(left, right, total, FACTORS)

    index = (part * counts[1].value + group, down, channel) + taps
    inside = (True, down < filters, exists)
    for _ in tl.static_range(len(taps)):
        inside += (exists,)
    finish(epilogue, targets, (total,), index, inside, index)
