"""Convolution on the FMA units, for groups too narrow to fill a matrix tile: depthwise above all.

A lane takes a patch of pixels in a vector of neighbouring groups, and follows a `Stencil`.
Nothing is ever multiplied by a zero that only the tiling put there.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import maths
from ..common.access import (
    Hook,
    Target,
    all_inside,
    await_inputs,
    evaluate,
    finish,
    locate_lanes,
    read_factor,
    store,
    store_plane,
    unravel,
)
from .stencil import Walk


class Job(NamedTuple):
    a: Hook
    b: Hook
    epilogue: Hook
    targets: Any
    walks: Any  # constants
    sources: Any  # for each spatial axis, the length of `a`
    results: Any  # and of what the patches cover
    lanes: Any
    counts: Any  # divisors: the digits of a lane's number
    digit_of: Any  # where among them lie the cluster of groups, the vector in it, and then the kernel's own digits
    cluster: Any  # vectors in one
    accumulator: tl.constexpr
    overlap: tl.constexpr


@triton.jit
def _locate(job: Job, lanes: tl.tensor, vector: tl.tensor) -> tl.tuple:
    """A lane's groups, its other digits, and whether it exists."""
    digits, live = locate_lanes(job, lanes, lanes.shape[0])
    return (digits[0] * job.cluster + digits[1]) * vector.shape[1] + vector, digits[2:], live


@triton.jit
def _first_result(walk: Walk, block: tl.tensor) -> tl.tensor:
    return block // walk.spacing * (walk.patch * walk.spacing) + block % walk.spacing


@triton.jit
def _visit(walk: Walk, result: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """The origin of a chunk's sources, and its first tap. A source that does not exist is put out of range."""
    tap = chunk * walk.chunk
    if walk.kind == "forward":
        source = result * walk.stride + tap * walk.dilation
    elif walk.kind == "backward":
        source = result // walk.stride - tap * walk.dilation // walk.stride
    elif walk.kind == "phased":
        tap = (result + walk.left) % walk.stride + chunk * walk.stride
        source = tl.where(tap < walk.filter, (result + walk.left) // walk.stride - chunk, -1)
    else:
        distance = result + walk.left - tap * walk.dilation
        source = tl.where(distance % walk.stride == 0, distance // walk.stride, -1)
    return source, tap


@triton.jit
def _near(origin: tl.tuple, OFFSETS: tl.tuple, lengths: tl.tuple) -> tl.tuple:
    """The index that lies at spatial `OFFSETS` from `origin`, and its `inside`."""
    zero = tl.cast(0, tl.int32)
    offsets, inside = (zero, zero, zero), (True, True, True)
    for i in tl.static_range(len(lengths)):
        offsets += (zero + OFFSETS[i],)
        inside += ((origin[3 + i] + OFFSETS[i]).to(tl.uint32) < tl.cast(lengths[i], tl.uint32),)
    return (origin, offsets), inside


@triton.jit
def _read_all(job: Job, factor: Hook, origin: tl.tuple, OFFSETS: tl.tuple, lengths: tl.tuple) -> tl.tuple:
    values = ()
    for i in tl.static_range(len(OFFSETS)):
        index, inside = _near(origin, OFFSETS[i], lengths)
        values += (read_factor(factor, index, inside).to(job.accumulator),)
    return values


@triton.jit
def _zeros(job: Job, like: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += ((like * 0).to(job.accumulator),)
    return values


@triton.jit
def _add_up(values: tl.tuple, counted: tl.tuple) -> tl.tensor:
    total = tl.where(counted[0], values[0], 0)
    for j in tl.static_range(1, len(values)):
        total += tl.where(counted[j], values[j], 0)
    return total


@triton.jit
def _store_sum(target: Target, values: tl.tuple, counted: tl.tuple, blocks: tl.tuple, live: tl.tensor) -> None:
    """A sum over the patched axes leaves as one value for the patch, and moments as three."""
    sums, inside = (_add_up(values, counted),), [live for _ in blocks]
    if target.plane is not None:
        count = _add_up([tl.where(True, 1.0, value) for value in values], counted)
        mean = maths.divide(sums[0], tl.maximum(count, 1.0))
        sums = (count, mean, _add_up([(value - mean) * (value - mean) for value in values], counted))
    for i in tl.static_range(len(sums)):
        store_plane(target, sums[i], blocks, inside, i)


@triton.jit
def _deliver(
    job: Job, totals: tl.tuple, origin: tl.tuple, blocks: tl.tuple, live: tl.tensor, RESULTS: tl.tuple
) -> None:
    patch, counted = (), ()
    for j in tl.static_range(len(totals)):  # before any store, past which no load could move or be shared
        index, inside = _near(origin, RESULTS[j], job.results)
        patch += (evaluate(job.epilogue, (totals[j],), index, (live,) + inside[1:], None),)
    for j in tl.static_range(len(totals)):
        index, inside = _near(origin, RESULTS[j], job.results)
        inside = (live,) + inside[1:]
        counted += (all_inside(inside),)
        for r in tl.static_range(len(job.targets)):
            if not job.targets[r].fold_rows:
                store(job.targets[r], patch[j][r], index, inside, None)
    for r in tl.static_range(len(job.targets)):
        if job.targets[r].fold_rows:
            _store_sum(job.targets[r], [values[r] for values in patch], counted, blocks, live)


@triton.jit
def direct_taps(
    job: Job,
    lanes: tl.tensor,
    vector: tl.tensor,
    depth: tl.tensor,
    RESULTS: tl.tuple,
    TAPS: tl.tuple,
    SOURCES: tl.tuple,
    PRODUCTS: tl.tuple,
    CHUNKS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Forward and backward data. A lane's own digits are its image, its channel in the group, and its patch."""
    await_inputs(job.overlap)
    group, digits, live = _locate(job, lanes, vector)
    origin, blocks = (group, digits[0], digits[1]), (group, digits[0], digits[1])
    for i in tl.static_range(len(job.walks)):
        origin, blocks = origin + (_first_result(job.walks[i], digits[2 + i]),), blocks + (digits[2 + i],)

    totals = _zeros(job, group, len(RESULTS))
    for step in range(depth * CHUNKS):
        rest, source, tap = tl.cast(step, tl.int32), (), ()
        for i in tl.static_range(len(job.walks) - 1, -1, -1):
            at, first = _visit(job.walks[i], origin[3 + i], rest % job.walks[i].chunks)
            rest, source, tap = rest // job.walks[i].chunks, (at,) + source, (first,) + tap
        filters = [walk.filter for walk in job.walks]
        a = _read_all(job, job.a, (group, digits[0], rest) + source, SOURCES, job.sources)
        b = _read_all(job, job.b, (group, digits[1], rest) + tap, TAPS, filters)
        grown = ()
        for j in tl.static_range(len(RESULTS)):
            total = totals[j]
            for t in tl.static_range(len(TAPS)):
                if PRODUCTS[j][t] >= 0:
                    more = total + a[PRODUCTS[j][t]] * b[t]
                    if RAGGED:  # the last chunk passes the end of the filter
                        more = tl.where(all_inside(_near(blocks[:3] + tap, TAPS[t], filters)[1]), more, total)
                    total = more
            grown += (total,)
        totals = grown
    _deliver(job, totals, origin, blocks, live, RESULTS)


@triton.jit
def direct_weight(
    job: Job,
    lanes: tl.tensor,
    vector: tl.tensor,
    filters: tl.tensor,
    slices: tl.tensor,
    patches: tl.tensor,
    patch_counts: tl.tuple,
    patch_digit_of: tl.tuple,
    ADDS_LANES: tl.constexpr,
    RESULTS: tl.tuple,
    TAPS: tl.tuple,
    SOURCES: tl.tuple,
    PRODUCTS: tl.tuple,
) -> None:
    """Backward weight. A lane's own digits are its slice, its channels of dy and of x, and its chunk of taps.

    Slices take the patches in turn, so that lanes which run together read neighbouring pixels. With `ADDS_LANES`,
    a program's lanes differ only in their slice, and it stores their total as one slice.
    """
    await_inputs(job.overlap)
    group, digits, live = _locate(job, lanes, vector)
    totals = _zeros(job, group, len(TAPS))
    for step in range(tl.cdiv(patches, slices)):
        number = step * slices + digits[0]
        ordered = unravel(tl.minimum(number, patches - 1), patch_counts)
        place = [ordered[position] for position in patch_digit_of]
        pixel, source = (group, place[0], digits[1]), (group, place[0], digits[2])
        for i in tl.static_range(len(job.walks)):
            pixel += (_first_result(job.walks[i], place[1 + i]),)
            source += (_visit(job.walks[i], pixel[3 + i], digits[3 + i])[0],)
        x, dy = _read_all(job, job.a, source, SOURCES, job.sources), _read_all(job, job.b, pixel, RESULTS, job.results)
        for j in tl.static_range(len(RESULTS)):
            exists, grown = all_inside(_near(pixel, RESULTS[j], job.results)[1]) & (number < patches), ()
            for t in tl.static_range(len(TAPS)):
                grown += (tl.where(exists, totals[t] + x[PRODUCTS[j][t]] * dy[j], totals[t]),)
            totals = grown

    stored = digits[0]
    if ADDS_LANES:
        totals = [tl.broadcast(tl.sum(total, 0, keep_dims=True), total)[0] for total in totals]
        stored, live = stored // lanes.shape[0], lanes == 0
    origin = (group, stored * filters + digits[1], digits[2])
    for i in tl.static_range(len(job.walks)):
        origin += (digits[3 + i] * job.walks[i].chunk,)
    for t in tl.static_range(len(TAPS)):
        index, inside = _near(origin, TAPS[t], [walk.filter for walk in job.walks])
        finish(job.epilogue, job.targets, (totals[t],), index, (live,) + inside[1:], None)


@triton.jit
def direct(BODY: tl.constexpr, job: Job, args: tl.tuple, LANES: tl.constexpr, VECTOR: tl.constexpr) -> None:
    BODY(job, tl.arange(0, LANES)[:, None], tl.arange(0, VECTOR)[None, :], *args)
