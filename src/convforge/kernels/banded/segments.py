"""The geometry that the banded kernels share.

A segment is a block of results along the last axis, and reads a window of sources. A tile is any M segments, in each of
a few groups. Its segments move together down one axis, a step at a time, so each row of sources is read once and serves
a run of taps. A signal moves along its only axis, a window at a time.

A tile is [segment, position, group and channel] in memory, and [group, segment, position and channel] as an operand.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import Divisor, View, divide, unravel


class BandAxis(NamedTuple):
    """Result `r` reads position `r * stride + tap * dilation - left`. Backward data is this too, with its filter
    reversed and its sources `spread` apart."""

    length: Any
    source: Any  # positions
    stride: Any
    dilation: Divisor
    left: Any
    spread: tl.constexpr
    filter: Any
    chunk: Any  # taps that are taken together
    chunks: Divisor


class Stream(NamedTuple):
    axis: tl.constexpr
    run: tl.constexpr  # steps whose results a row of sources adds to
    advance: Any  # results between steps
    phases: Divisor  # segments that fill that gap
    period: Divisor  # taps between those of a run
    steps: Divisor  # of a segment
    rows: Any  # the first that has a source, and the end of those


class Shape(NamedTuple):
    """Of a tile. Every member is a constant power of two."""

    groups: Any
    m: Any
    window: Any
    block: Any
    depth: Any
    columns: Any


class Job(NamedTuple):
    a: View
    b: View
    axes: Any
    stream: Stream
    shape: Shape
    batch: Any
    counts: Any  # divisors: the digits of a segment's number, which are its image and one for each axis
    programs: Any  # likewise of a program's: its slice, its chunk in backward weight, and its groups
    steps: Any  # of all tiles
    share: Any  # of those, in a slice
    groups: Any
    depth: Any
    columns: Any
    overlap: tl.constexpr


class Tools(NamedTuple):
    """What an entry point brings: a tensor of zeros in each layout, and the functions that depend on those."""

    sources: Any
    results: Any
    left: Any
    right: Any
    sums: Any
    filters: Any  # in backward weight, the terms of a chunk's taps
    grid: Any  # (like) -> its coordinates along each of three axes
    convert: Any  # (value, like)
    multiply: Any  # (left, right, sums)
    # A tile is sent for `ahead` turns before it is received. It waits in a ring, or without one in registers.
    ahead: tl.constexpr
    ring: Any  # for the sources
    other_ring: Any  # for dy, or the bands
    send: Any  # (ring, turn, view, index, inside) -> what must be held meanwhile
    receive: Any  # (ring, turn, held, like, how many later ones may be on their way)
    send_run: Any  # (slot, bands, first, rows), and
    multiply_run: Any  # (left, slot, sums, fresh): see `runs`
    settle: Any  # (ring): wait for all
    # Between the turns of a loop, each 16-bit value of an operand would take a register of its own.
    pack: Any  # (right)
    unpack: Any  # (packed, like)


@triton.jit
def by_group(tile: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    apart = tile.reshape(tile.shape[0], tile.shape[1], GROUPS, tile.shape[2] // GROUPS).permute(2, 0, 1, 3)
    return apart.reshape(GROUPS, tile.shape[0], apart.shape[2] * apart.shape[3])


@triton.jit
def by_segment(matrices: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    """The inverse."""
    apart = matrices.reshape(matrices.shape[0], matrices.shape[1], POSITIONS, matrices.shape[2] // POSITIONS)
    return apart.permute(1, 2, 0, 3).reshape(apart.shape[1], POSITIONS, apart.shape[0] * apart.shape[3])


@triton.jit
def tiles_of(job: Job, part: tl.tensor) -> tl.tuple:
    """The first that a slice works on, and the end of those. Every slice has as many steps, so it may cut two."""
    last = tl.minimum((part + 1) * job.share, job.steps) - 1
    return divide(part * job.share, job.stream.steps)[0], divide(last, job.stream.steps)[0] + 1


@triton.jit
def steps_of(job: Job, part: tl.tensor, tile: tl.tensor) -> tl.tuple:
    first = part * job.share - tile * job.stream.steps.value
    return tl.maximum(first, 0), tl.minimum(first + job.share, job.stream.steps.value)


@triton.jit
def locate(job: Job, tile: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The image of each segment, and its first result."""
    digits, origin = unravel(rows + tile * job.shape.m, job.counts), ()
    for i in tl.static_range(len(job.axes)):
        at = digits[1 + i]
        if len(job.axes) == 1:
            at *= job.stream.steps.value * job.stream.advance
        elif i == job.stream.axis:
            part, phase = divide(at, job.stream.phases)
            at = part * job.stream.steps.value * job.stream.advance + phase
        elif i == len(job.axes) - 1:
            at *= job.shape.block
        origin += (at,)
    return digits[0], origin


@triton.jit
def first_taps(job: Job, chunk: tl.tensor) -> tl.tuple:
    digits, taps = unravel(chunk, [axis.chunks for axis in job.axes]), ()
    for i in tl.static_range(len(job.axes)):
        if i == job.stream.axis and len(job.axes) > 1:
            number, phase = divide(digits[i], job.stream.period)
            taps += (number * job.stream.period.value * job.stream.run + phase,)
        else:
            taps += (digits[i] * job.axes[i].chunk,)
    return taps


@triton.jit
def _channels(job: Job, lane: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The group and the channel of each."""
    width: tl.constexpr = columns.shape[2] // job.shape.groups
    return lane * job.shape.groups + columns // width, tl.cast(0, tl.int32) if width == 1 else columns % width


@triton.jit
def windows(
    job: Job,
    T: Tools,
    lane: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    taps: tl.tuple,
    bounds: tl.tuple,
    reach: tl.tensor,
) -> tl.tuple:
    """The `index` and `inside` of a row of them, `reach` long. `bounds` has the first position to read along each
    axis, and the end of those."""
    segments, positions, columns = T.grid(T.sources)
    image, origin = locate(job, tile, segments)
    group, channel = _channels(job, lane, columns)
    index, inside = (group, image, channel), (group < job.groups, image < job.batch, channel < job.depth)
    zero = tl.cast(0, tl.int32)
    near = (zero, zero, zero)
    for i in tl.static_range(len(job.axes)):
        at = origin[i] + row * job.stream.advance if i == job.stream.axis else origin[i]
        at = at * job.axes[i].stride + taps[i] * job.axes[i].dilation.value - job.axes[i].left
        offset = positions if i == len(job.axes) - 1 else zero
        exists = (offset < reach) & (at + offset >= bounds[i][0]) & (at + offset < bounds[i][1])
        if job.axes[i].spread > 1:
            exists &= (at + offset) % job.axes[i].spread == 0
            at, offset = (at + offset) // job.axes[i].spread, zero
        index, near, inside = index + (at,), near + (offset,), inside + (exists,)
    return (index, near), inside


@triton.jit
def place(job: Job, T: Tools, lane: tl.tensor, tile: tl.tensor, step: tl.tensor) -> tl.tuple:
    """The `index` and `inside` of a step's results."""
    segments, positions, columns = T.grid(T.results)
    image, origin = locate(job, tile, segments)
    group, channel = _channels(job, lane, columns)
    index, inside = (group, image, channel), (group < job.groups, image < job.batch, channel < job.columns)
    for i in tl.static_range(len(job.axes)):
        at = origin[i] + step * job.stream.advance if i == job.stream.axis else origin[i]
        at = at + positions if i == len(job.axes) - 1 else at
        index, inside = index + (at,), inside + (at < job.axes[i].length,)
    return index, inside
