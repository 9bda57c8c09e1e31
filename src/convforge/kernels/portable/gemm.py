"""Implicit matrix products in plain Triton: masked loads feed `tl.dot`."""

import triton
import triton.language as tl

from ..common.access import Hook, await_inputs, finish, read_factor, unravel
from ..common.products import multiply
from ..common.splits import Split, slice_of
from ..common.taps import Schedule, box_offsets, box_origin, count_taps, locate, place
from ..common.terms import Terms, repaired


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

    # One flat loop, which Triton can pipeline. `taps` and `channel` turn like an odometer.
    total = tl.zeros([M, N], ACCUMULATOR)
    taps = ()
    for _ in tl.static_range(len(offsets)):
        taps += (0,)
    channel = 0
    for _step in range(count_taps(tile) * tl.cdiv(depth, K)):
        across = channel * K + tl.arange(0, K)[None, :]
        down = channel * K + tl.arange(0, K)[:, None]
        a_index, a_inside = (tile.group, images, across), (True, images < schedule.axes[0].length, across < depth)
        b_index, b_inside = (tile.group, columns, down), (True, columns < width, down < depth)
        for i in tl.static_range(1, len(offsets)):
            at = tile.spans[i].source + taps[i] * schedule.axes[i].move.value + offsets[i] * schedule.axes[i].step
            a_index, a_inside = a_index + (at,), a_inside + ((at >= 0) & (at < schedule.axes[i].source),)
            b_index, b_inside = b_index + (tile.spans[i].tap + taps[i] * schedule.axes[i].tap_step,), b_inside + (True,)
        total = multiply(read_factor(a, a_index, a_inside), read_factor(b, b_index, b_inside), total, FACTORS)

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
    across = row_tile * M + tl.arange(0, M)[None, :]
    offsets = box_offsets(axes, tl.arange(0, K)[:, None])

    total = tl.zeros([M, N], ACCUMULATOR)
    first, boxes = slice_of(split, part)
    for step in range(boxes):
        origin = box_origin(axes, first + step)
        images = origin[0] + offsets[0]
        x_index, x_inside = (group, images, channel), (True, images < axes[0].length, exists)
        dy_index, dy_inside = (group, images, across), (True, images < axes[0].length, across < filters)
        for i in tl.static_range(1, len(axes)):
            pixel = origin[i] + offsets[i]
            at = pixel * axes[i].step - axes[i].shift + taps[i - 1] * axes[i].move.value
            # x is masked where the box overhangs too: dy is zero there, but zero times NaN is not.
            x_index = x_index + (at,)
            x_inside = x_inside + ((pixel < axes[i].length) & (at >= 0) & (at < axes[i].source),)
            dy_index, dy_inside = dy_index + (pixel,), dy_inside + (pixel < axes[i].length,)
        left = tl.trans(read_factor(dy, dy_index, dy_inside))
        total = multiply(left, read_factor(x, x_index, x_inside), total, FACTORS)

    down = row_tile * M + tl.arange(0, M)[:, None]
    index = (part * counts[1].value + group, down, channel) + taps
    inside = (True, down < filters, exists)
    for _ in tl.static_range(len(taps)):
        inside += (exists,)
    finish(epilogue, targets, (total,), index, inside, index)
