"""An operand with a few channels, whose taps are folded in among them.

It cannot load as whole vectors, so it is gathered. The window is compiled in, which makes each term's offset a
constant, and whatever lies past the last term is masked on both sides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import Hook, all_inside, finish, read_factor
from ..common.splits import slice_of
from ..common.taps import box_offsets, box_origin
from ..common.terms import is_spoilt


class Line(NamedTuple):
    """The elements under a window's last axis, where they are neighbours that can load in pairs."""

    pitch: Any  # elements in a pixel: its channels, or 1 if those lie apart
    lead: Any  # spare elements before the first, which start the line on a pair
    length: Any  # without any spare ones
    unit: Any  # a power of two that divides the line's terms


class Fold(NamedTuple):
    """Constants. A term's number counts through the taps of each axis, and then through the channels.

    With a `line`, the last axis counts its elements instead, and comes after the channels.
    """

    taps: Any
    dilations: Any
    depth: Any
    terms: Any
    line: Any = None


@triton.jit
def digits(term: tl.tensor, fold: Fold) -> tl.tuple:
    rest, taps = term, ()
    if fold.line is not None:  # a thread's terms lie in constant units, so the compiler can do this division
        units: tl.constexpr = fold.taps[-1] // fold.line.unit
        rest = term // fold.line.unit
        rest, taps = rest // units, (rest % units * fold.line.unit + term % fold.line.unit,)
    rest, channel = rest // fold.depth, rest % fold.depth
    if fold.line is None:  # or 2 or 4 channels would draw the lanes off the pixels
        channel = tl.max_contiguous(channel, [1, 1])
    for i in tl.static_range(len(fold.taps) - len(taps) - 1, -1, -1):
        rest, taps = rest // fold.taps[i], (rest % fold.taps[i],) + taps
    return channel, taps


@triton.jit
def gather(thin: Hook, axes: tl.tuple, group: tl.tensor, pixel: tl.tuple, term: tl.tensor, fold: Fold) -> tl.tuple:
    """[pixels, terms], and which of them exist."""
    channel, taps = digits(term, fold)
    zero = tl.cast(0, tl.int32)
    origin, offsets = (group, pixel[0], zero), (zero, zero, channel)
    inside, exists = (True, True, term < fold.terms), True
    for i in tl.static_range(len(axes)):
        exists &= pixel[i] < axes[i].length
    for i in tl.static_range(1, len(axes)):
        at, offset = pixel[i] * axes[i].step - axes[i].shift, taps[i - 1] * fold.dilations[i - 1]
        origin, offsets = origin + (at,), offsets + (offset,)
        if i == 1:  # a pixel that does not exist is moved past the end, which spares each term a test
            at = tl.where(exists, at, axes[i].source)
        inside += ((at + offset).to(tl.uint32) < tl.cast(axes[i].source, tl.uint32),)
    return read_factor(thin, (origin, offsets), inside), all_inside(inside)


@triton.jit
def is_spare(term: tl.tensor, fold: Fold) -> tl.tensor:
    """Whether it only fills up a line."""
    return (digits(term, fold)[1][-1] - fold.line.lead).to(tl.uint32) >= fold.line.length


@triton.jit
def in_filter(axes: tl.tuple, term: tl.tensor, fold: Fold) -> tl.tuple:
    """The channel and the taps of a term, as the filter counts them, and whether it has one."""
    channel, taps = digits(term, fold)
    index, exists = (), term < fold.terms
    if fold.line is not None:
        element, exists = taps[-1] - fold.line.lead, exists & ~is_spare(term, fold)
        channel, taps = channel + element % fold.line.pitch, taps[:-1] + (element // fold.line.pitch,)
    for i in tl.static_range(1, len(axes)):
        index += (axes[i].first_tap + taps[i - 1] * axes[i].tap_step,)
    return channel, index, exists


@triton.jit
def read_filter(
    filters: Hook, axes: tl.tuple, group: tl.tensor, columns: tl.tensor, width: tl.tensor, term: tl.tensor, fold: Fold
) -> tl.tensor:
    channel, taps, exists = in_filter(axes, term, fold)
    inside = [True, columns < width, exists] + [True for _ in taps]
    return read_factor(filters, (group, columns, channel) + taps, inside)


@triton.jit
def pixels_of(axes: tl.tuple, box: tl.tensor, rows: tl.tensor) -> tl.tuple:
    origin, offsets, pixel = box_origin(axes, box), box_offsets(axes, rows), ()
    for i in tl.static_range(len(axes)):
        pixel += (origin[i] + offsets[i],)
    return pixel


@triton.jit
def in_wide(axes: tl.tuple, group: tl.tensor, pixel: tl.tuple, channels: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The `index` and `inside` of the image that has many channels."""
    inside = (True, pixel[0] < axes[0].length, channels < width)
    for i in tl.static_range(1, len(axes)):
        inside += (pixel[i] < axes[i].length,)
    return (group, pixel[0], channels) + pixel[1:], inside


class Gradient(NamedTuple):
    """Backward weight: [channels of the wide operand] x [all terms]."""

    thin: Hook
    wide: Hook
    epilogue: Hook
    targets: Any
    axes: Any
    split: Any
    counts: Any  # divisors: the slices, the groups and the tiles of channels
    width: Any
    fold: Fold
    swapped: tl.constexpr  # whether the thin operand is dy, and not x


@triton.jit
def store_gradient(
    job: Gradient, total: tl.tensor, program: tl.tuple, term: tl.tensor, channels: tl.tensor, PIXELS: tl.constexpr
) -> None:
    """`program` has a digit for each of the job's counts, and a box has so many `PIXELS`."""
    part, group = program[0], program[1]
    # dy has no padding, so a NaN in x must not meet the zeros around it: sum such a slice again, pixel by pixel.
    if job.swapped and total.dtype.is_floating():
        if is_spoilt(total):
            first, boxes = slice_of(job.split, part)
            total = tl.where(False, total, 0.0)
            for number in range(boxes * PIXELS):
                at = tl.cast(number, tl.int32)
                one = pixels_of(job.axes, first + at // PIXELS, at % PIXELS)
                value, exists = gather(job.thin, job.axes, group, one, term, job.fold)
                other = read_factor(job.wide, *in_wide(job.axes, group, one, channels, job.width))
                total += tl.where(exists, other.to(total.dtype) * value.to(total.dtype), 0.0)
    channel, taps, exists = in_filter(job.axes, term, job.fold)
    index = (part * job.counts[1].value + group,) + ((channel, channels) if job.swapped else (channels, channel)) + taps
    inside = [True, exists, channels < job.width] if job.swapped else [True, channels < job.width, exists]
    finish(job.epilogue, job.targets, (total,), index, inside + [exists for _ in taps], index)
