"""Matrix products for an operand with a few channels, whose taps are folded in among them.

Such an operand cannot load as vectors, so it is gathered. The window is compiled in, which makes each
term's offset a constant, and whatever lies past the last term is masked on both sides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import Hook, all_inside, await_inputs, finish, read_factor, unravel
from ..common.products import multiply
from ..common.splits import Split, slice_of
from ..common.taps import Schedule, box_offsets, box_origin, locate, place
from ..common.terms import is_spoilt


class Fold(NamedTuple):
    """Constants. A term's number counts through the taps of each axis, and then through the channels."""

    taps: Any
    dilations: Any
    depth: Any
    terms: Any


@triton.jit
def _digits(term: tl.tensor, fold: Fold) -> tl.tuple:
    rest, taps = term // fold.depth, ()
    for i in tl.static_range(len(fold.taps) - 1, -1, -1):
        rest, taps = rest // fold.taps[i], (rest % fold.taps[i],) + taps
    return tl.max_contiguous(term % fold.depth, [1, 1]), taps  # or 2 or 4 channels would draw the lanes off the pixels


@triton.jit
def _gather(thin: Hook, axes: tl.tuple, group: tl.tensor, pixel: tl.tuple, term: tl.tensor, fold: Fold) -> tl.tuple:
    """[pixels, terms], and which of them exist."""
    channel, taps = _digits(term, fold)
    zero = tl.cast(0, tl.int32)
    origin, offsets = (group, pixel[0], zero), (zero, zero, channel)
    inside = (True, pixel[0] < axes[0].length, term < fold.terms)
    for i in tl.static_range(1, len(axes)):
        at, offset = pixel[i] * axes[i].step - axes[i].shift, taps[i - 1] * fold.dilations[i - 1]
        origin, offsets = origin + (at,), offsets + (offset,)
        inside += ((pixel[i] < axes[i].length) & ((at + offset).to(tl.uint32) < tl.cast(axes[i].source, tl.uint32)),)
    return read_factor(thin, (origin, offsets), inside), all_inside(inside)


@triton.jit
def _in_filter(axes: tl.tuple, term: tl.tensor, fold: Fold) -> tl.tuple:
    """The channel and the taps of a term, as the filter counts them."""
    channel, taps = _digits(term, fold)
    index = ()
    for i in tl.static_range(1, len(axes)):
        index += (axes[i].first_tap + taps[i - 1] * axes[i].tap_step,)
    return channel, index


@triton.jit
def thin_taps(
    a: Hook,
    b: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    schedule: Schedule,
    width: tl.tensor,
    fold: Fold,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    UNROLL: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Forward, and backward data at stride 1."""
    await_inputs(OVERLAP)
    tile = locate(schedule, tl.program_id(0))
    rows, columns = tl.arange(0, M)[:, None], tile.column * N + tl.arange(0, N)[None, :]
    index, inside, numbers = place(schedule.axes, tile, rows, columns, width, tile.column)
    total = tl.zeros([M, N], ACCUMULATOR)
    for first in tl.range(0, fold.terms, K, loop_unroll_factor=UNROLL):
        left = _gather(a, schedule.axes, tile.group, (index[1],) + index[3:], first + tl.arange(0, K)[None, :], fold)[0]
        down = first + tl.arange(0, K)[:, None]
        channel, taps = _in_filter(schedule.axes, down, fold)
        exists = (True, columns < width, down < fold.terms)
        for _ in tl.static_range(len(taps)):
            exists += (True,)
        total = multiply(left, read_factor(b, (tile.group, columns, channel) + taps, exists), total, FACTORS)
    finish(epilogue, targets, (total,), index, inside, numbers)


@triton.jit
def _pixels(axes: tl.tuple, box: tl.tensor, rows: tl.tensor) -> tl.tuple:
    origin, offsets, pixel = box_origin(axes, box), box_offsets(axes, rows), ()
    for i in tl.static_range(len(axes)):
        pixel += (origin[i] + offsets[i],)
    return pixel


@triton.jit
def _read_wide(
    wide: Hook, axes: tl.tuple, group: tl.tensor, pixel: tl.tuple, channels: tl.tensor, width: tl.tensor
) -> tl.tensor:
    inside = (True, pixel[0] < axes[0].length, channels < width)
    for i in tl.static_range(1, len(axes)):
        inside += (pixel[i] < axes[i].length,)
    return read_factor(wide, (group, pixel[0], channels) + pixel[1:], inside)


@triton.jit
def thin_weight(
    thin: Hook,
    wide: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    axes: tl.tuple,
    split: Split,
    counts: tl.tuple,
    width: tl.tensor,
    fold: Fold,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SWAPPED: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Backward weight: [channels of the wide operand] x [all terms]. The thin one is x, or dy if `SWAPPED`."""
    await_inputs(OVERLAP)
    part, group, row_tile = unravel(tl.program_id(0), counts)
    across, down = row_tile * M + tl.arange(0, M)[None, :], row_tile * M + tl.arange(0, M)[:, None]
    first, boxes = slice_of(split, part)
    totals = ()
    for _ in tl.static_range(0, fold.terms, N):
        totals += (tl.zeros([M, N], ACCUMULATOR),)
    for step in range(boxes):
        pixel = _pixels(axes, first + step, tl.arange(0, K)[:, None])
        left, grown = tl.trans(_read_wide(wide, axes, group, pixel, across, width)), ()
        for i in tl.static_range(len(totals)):
            right = _gather(thin, axes, group, pixel, tl.arange(0, N)[None, :] + i * N, fold)[0]
            grown += (multiply(left, right, totals[i], FACTORS),)
        totals = grown

    for i in tl.static_range(len(totals)):
        total, term = totals[i], tl.arange(0, N)[None, :] + i * N
        # dy has no padding, so a NaN in x must not meet the zeros around it: sum such a slice again, pixel by pixel.
        if SWAPPED and ACCUMULATOR.is_floating():
            if is_spoilt(total):
                total = tl.zeros([M, N], ACCUMULATOR)
                for number in range(boxes * K):
                    one = _pixels(axes, first + tl.cast(number, tl.int32) // K, tl.cast(number, tl.int32) % K)
                    value, exists = _gather(thin, axes, group, one, term, fold)
                    product = _read_wide(wide, axes, group, one, down, width).to(ACCUMULATOR) * value.to(ACCUMULATOR)
                    total += tl.where(exists, product, 0.0)
        channel, taps = _in_filter(axes, term, fold)
        index = (part * counts[1].value + group,) + ((channel, down) if SWAPPED else (down, channel)) + taps
        inside = (True,) + ((term < fold.terms, down < width) if SWAPPED else (down < width, term < fold.terms))
        for _ in tl.static_range(len(taps)):
            inside += (term < fold.terms,)
        finish(epilogue, targets, (total,), index, inside, index)
