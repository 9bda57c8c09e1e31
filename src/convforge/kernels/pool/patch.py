"""Pooling in which a lane makes a patch of results for several channels, and reads each source of the patch once.

The same walk serves both directions. Going forward the sources are input positions. Going backward
they are the windows that cover the patch, so the gradient is gathered and needs no atomics.
Where a loop is unrolled, whether a source belongs to a result is known, and costs nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import all_inside, await_inputs, load, locate_lanes
from .windows import Job, Slide, deliver, join, read, share, spanned, start, window_number


class Walk(NamedTuple):
    """How a lane visits its sources along one axis."""

    kind: tl.constexpr  # "forward"; backward "phased" (the patch is whole strides), "windows" or "dilated"
    patch: tl.constexpr
    sources: Any  # a constant, unless the windows are adaptive
    unroll: tl.constexpr
    inner_results: tl.constexpr  # in the patch, along the axes after this one
    inner_taps: Any


@triton.jit
def _adaptive_sources(axis: Slide, walk: Walk, block: tl.tensor) -> tl.tuple:
    count, length = (axis.output, axis.input) if walk.kind == "forward" else (axis.input, axis.output)
    return spanned(block, count, length)


@triton.jit
def _first_source(axis: Slide, walk: Walk, block: tl.tensor) -> tl.tensor:
    if axis.adaptive:
        at = _adaptive_sources(axis, walk, block)[0]
    elif walk.kind == "forward":
        at = block * (walk.patch * axis.stride) - axis.left
    elif walk.kind == "phased":
        at = block * (walk.patch // axis.stride) + (axis.left + walk.patch - 1) // axis.stride
    elif walk.kind == "windows":
        at = tl.minimum((block * walk.patch + axis.left) // axis.stride, axis.output - 1)
    else:
        at = block * 0
    return at


@triton.jit
def _visit(axis: Slide, walk: Walk, block: tl.tensor, step: tl.tensor) -> tl.tuple:
    """One source: its offset from the first, whether it exists, and for each result its tap and whether that does."""
    first, exists = _first_source(axis, walk, block), True
    if axis.adaptive:
        offset, exists = step, first + step < _adaptive_sources(axis, walk, block)[1]
        tap = step if walk.kind == "forward" else block - spanned(first + step, axis.output, axis.input)[0]
    elif walk.kind == "forward":
        offset, tap = step * axis.dilation, step
    elif walk.kind == "phased":
        offset, tap = -step, (step - (axis.left + walk.patch - 1) // axis.stride) * axis.stride + axis.left
    elif walk.kind == "windows":
        offset, tap = -step, block * walk.patch + axis.left - (first - step) * axis.stride
    else:
        distance = block + axis.left - step * axis.dilation
        offset, tap = distance // axis.stride, step
        exists = offset * axis.stride == distance
    length = axis.input if walk.kind == "forward" else axis.output
    exists &= (first + offset).to(tl.uint32) < length.to(tl.uint32)

    taps, joined = (), ()
    for j in tl.static_range(walk.patch):
        taps += (tap - j * axis.stride if walk.kind == "forward" else tap + j,)
        joined += ((taps[j] >= 0) & (taps[j] < axis.filter),)
    if walk.patch == 1:  # cheaper as the mask of the load
        exists, joined = exists & all_inside(joined), (True,)
    return offset, exists, taps, joined


@triton.jit
def _reduce(
    job: Job, walks: tl.tuple, blocks: tl.tuple, origin: tl.tuple, offsets: tl.tuple, inside: tl.tuple
) -> tl.tuple:
    """The patch's running results over the axes that `offsets` leaves open. Neighbours share the inner reductions."""
    level: tl.constexpr = len(offsets) - 3
    if level == len(walks):
        value = read(job, origin, offsets, inside)
        if job.backward and job.divisor is None:
            value = share(job, value, origin, offsets)
        patch = ((value, tl.cast(0, tl.int32)),)
    else:
        patch = ()
        for _ in tl.static_range(walks[level].patch * walks[level].inner_results):
            patch += (start(job, origin[2]),)
        for step in tl.range(walks[level].sources, loop_unroll_factor=walks[level].unroll):
            offset, exists, taps, joined = _visit(
                job.window[level], walks[level], blocks[level], tl.cast(step, tl.int32)
            )
            inner = _reduce(job, walks, blocks, origin, offsets + (offset,), inside + (exists,))
            grown = ()
            for j in tl.static_range(walks[level].patch):
                for i in tl.static_range(walks[level].inner_results):
                    number = taps[j] * walks[level].inner_taps + inner[i][1]
                    grown += (join(job, patch[j * walks[level].inner_results + i], inner[i][0], number, joined[j]),)
            patch = grown
    return patch


@triton.jit
def _collect(
    job: Job,
    walks: tl.tuple,
    blocks: tl.tuple,
    origin: tl.tuple,
    offsets: tl.tuple,
    inside: tl.tuple,
    claims: tl.tuple,
    patch: tl.tuple,
) -> tl.tuple:
    """The gradient of a maximum. A result's claim is the index that would name it, and whether the window covers it."""
    level: tl.constexpr = len(offsets) - 3
    if level == len(walks):
        value = read(job, origin, offsets, inside)
        index = load(job.indices[0].view, (origin, offsets), inside, None)  # where it is masked, so is the value
        if job.indices[0].offset is not None:
            index -= window_number(job.indices[0], job.window, origin, offsets)
        grown = ()
        for j in tl.static_range(len(patch)):
            total = tl.where((index == claims[j][0]) & claims[j][1], patch[j][0] + value, patch[j][0])
            grown += ((total, patch[j][1]),)
        patch = grown
    else:
        for step in tl.range(walks[level].sources, loop_unroll_factor=walks[level].unroll):
            offset, exists, taps, joined = _visit(
                job.window[level], walks[level], blocks[level], tl.cast(step, tl.int32)
            )
            finer = ()
            for i in tl.static_range(len(claims)):
                for j in tl.static_range(walks[level].patch):
                    finer += ((claims[i][0] + taps[j] * job.indices[0].per_tap[level], claims[i][1] & joined[j]),)
            patch = _collect(job, walks, blocks, origin, offsets + (offset,), inside + (exists,), finer, patch)
    return patch


@triton.jit
def patch_pool(job: Job, walks: tl.tuple, spacing: tl.tensor, LANES: tl.constexpr, CHANNELS: tl.constexpr) -> None:
    """A lane's channels lie `spacing` apart, or side by side, as one vector, if that is None."""
    await_inputs(job.overlap)
    if spacing is None:
        digits, live = locate_lanes(job, tl.arange(0, LANES)[:, None], LANES)
        channel = digits[2] * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    else:  # a flat tile, since Triton's releases differ in which axis of a 2-D one they give to threads
        flat = tl.arange(0, CHANNELS * LANES)
        digits, live = locate_lanes(job, flat % LANES, LANES)
        channel = digits[2] + flat // LANES * spacing
    zero, blocks = tl.cast(0, tl.int32), digits[3:]
    first_source, first_result = (digits[0], digits[1], channel), (digits[0], digits[1], channel)
    for i in tl.static_range(len(walks)):
        first_source += (_first_source(job.window[i], walks[i], blocks[i]),)
        first_result += (blocks[i] * walks[i].patch,)

    if job.maximum and job.backward:
        patch, claims = (), ((zero, zero == 0),)
        for _ in tl.static_range(walks[0].patch * walks[0].inner_results):
            patch += (start(job, channel),)
        patch = _collect(job, walks, blocks, first_source, (zero, zero, zero), (True, True, True), claims, patch)
    else:
        patch = _reduce(job, walks, blocks, first_source, (zero, zero, zero), (True, True, True))

    for j in tl.static_range(len(patch)):
        offsets, inside = (zero, zero, zero), (live, True, True)
        for i in tl.static_range(len(walks)):
            offset = zero + j // walks[i].inner_results % walks[i].patch
            length = job.window[i].input if job.backward else job.window[i].output
            offsets, inside = offsets + (offset,), inside + (first_result[3 + i] + offset < length,)
        deliver(job, patch[j], first_result, offsets, inside)
