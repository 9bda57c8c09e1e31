"""Backward weight: [window] x [segments], times [segments] x [block]. A tap's gradient lies along one diagonal."""

import triton
import triton.language as tl

from ..common.access import Hook, await_inputs, finish, unravel
from ..common.terms import is_spoilt
from . import segments
from .segments import Job, Tools


@triton.jit
def _bounds(
    job: Job, T: Tools, tile: tl.tensor, first: tl.tensor, end: tl.tensor, lowest: tl.tuple, highest: tl.tuple
) -> tl.tuple:
    """The positions of x that these steps' results read under these taps."""
    origin, bounds = segments.locate(job, tile, T.grid(T.sources)[0])[1], ()
    for i in tl.static_range(len(job.axes)):
        axis, low, high = job.axes[i], origin[i], origin[i]
        if i == job.stream.axis:
            low, high = low + first * job.stream.advance, high + (end - 1) * job.stream.advance
        if i == len(job.axes) - 1:
            high += job.shape.block - 1
        low = low * axis.stride + lowest[i] * axis.dilation.value - axis.left
        high = tl.minimum(high, axis.length - 1) * axis.stride + highest[i] * axis.dilation.value - axis.left
        bounds += ((tl.maximum(low, 0), tl.minimum(high + 1, axis.source)),)
    return bounds


@triton.jit
def _send(
    job: Job,
    T: Tools,
    lane: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    taps: tl.tuple,
    bounds: tl.tuple,
) -> tl.tuple:
    index, inside = segments.windows(job, T, lane, tile, row, taps, bounds, job.shape.window)
    x = T.send(T.ring, row, job.a, index, inside)
    index, inside = segments.place(job, T, lane, tile, row)
    return x, T.send(T.other_ring, row, job.b, index, (inside[0], inside[1] & (row < end)) + inside[2:])


@triton.jit
def _sum_slice(
    job: Job, T: Tools, part: tl.tensor, lane: tl.tensor, taps: tl.tuple, lowest: tl.tuple, highest: tl.tuple
) -> tl.tuple:
    """`recent[i]` is dy of the step that began i rows ago."""
    run: tl.constexpr = job.stream.run
    sums, nothing = (), ()
    for _ in tl.static_range(run):
        sums, nothing = sums + (T.sums,), nothing + (T.pack(T.right),)
    first_tile, end_tile = segments.tiles_of(job, part)
    for tile in range(first_tile, end_tile):
        first, end = segments.steps_of(job, part, tile)
        bounds, recent = _bounds(job, T, tile, first, end, lowest, highest), nothing
        for early in tl.static_range(T.ahead):
            held = _send(job, T, lane, tile, first + early, end, taps, bounds)
        for row in range(first, tl.minimum(end + run - 1, job.stream.rows[1])):
            x = T.receive(T.ring, row, held[0], T.sources, 2 * (T.ahead - 1))
            dy = T.receive(T.other_ring, row, held[1], T.results, None)
            held, grown = _send(job, T, lane, tile, row + T.ahead, end, taps, bounds), ()
            left = T.convert(segments.by_group(x, job.shape.groups).permute(0, 2, 1), T.left)
            recent = (T.pack(T.convert(segments.by_group(dy, job.shape.groups), T.right)),) + recent[: run - 1]
            for i in tl.static_range(run):
                grown += (T.multiply(left, T.unpack(recent[i], T.right), sums[i]),)
            sums = grown
        T.settle(T.ring)
    return sums


@triton.jit
def _diagonals(job: Job, T: Tools, sums: tl.tensor, source: tl.tensor) -> tl.tensor:
    """[group and pair of channels, tap, 1], where `source` is the position that a result reads under a tap."""
    S: tl.constexpr = job.shape
    apart = sums.reshape(S.groups, S.window, S.depth, S.block, S.columns).permute(0, 2, 4, 1, 3)
    exists = (source >= 0) & (source < S.window)
    places = tl.broadcast(tl.where(exists, source, 0), T.filters)[0]
    terms = tl.gather(apart.reshape(S.groups * S.depth * S.columns, S.window, S.block), places, 1)
    return tl.sum(tl.where(exists, terms, 0.0), 2, keep_dims=True)


@triton.jit
def _store_taps(
    job: Job,
    T: Tools,
    epilogue: Hook,
    targets: tl.tuple,
    part: tl.tensor,
    lane: tl.tensor,
    taps: tl.tuple,
    sums: tl.tuple,
    wanted: tl.tuple,
    attempt: tl.tensor,
) -> None:
    """Those of a chunk from `wanted[0]` to `wanted[1]`. Those of a signal run on through its windows."""
    last: tl.constexpr = len(job.axes) - 1
    # Adding this zero keeps the compiler from working out the addresses before the sum, and spilling in its loop.
    pair, along, result = [each + (attempt >> 30) for each in T.grid(T.filters)]
    group = lane * job.shape.groups + pair // (job.shape.depth * job.shape.columns)
    channel, column = pair // job.shape.columns % job.shape.depth, pair % job.shape.columns
    exists = (group < job.groups) & (column < job.columns) & (channel < job.depth)
    for i in tl.static_range(len(sums)):
        further = along + i * job.shape.window if last == 0 else along
        source = further * job.axes[last].dilation.value + result * job.axes[last].stride
        total = _diagonals(job, T, sums[i], source - i * job.shape.window if last == 0 else source)
        for j in tl.static_range(i + 1, len(sums) if last == 0 else 0):
            total += _diagonals(job, T, sums[j], source - j * job.shape.window)
        index, counts = (part * job.groups + group, column, channel), exists
        for axis in tl.static_range(last + 1):
            tap = taps[axis] + (further if axis == last else 0 * along)
            if axis == job.stream.axis and last > 0:
                tap += i * job.stream.period.value
            index, counts = index + (tap,), counts & (tap >= wanted[0][axis]) & (tap <= wanted[1][axis])
        finish(epilogue, targets, (total,), index, [counts for _ in index], index)


@triton.jit
def _span(job: Job, taps: tl.tuple, attempt: tl.tensor) -> tl.tuple:
    """The lowest and highest tap along each axis: of the whole chunk at attempt 0, and then of one tap at a time."""
    last: tl.constexpr = len(job.axes) - 1
    lowest, highest = (), ()
    for i in tl.static_range(len(job.axes)):
        own = (attempt - 1) % job.axes[i].chunk if i == last else (attempt - 1) // job.axes[last].chunk
        step = job.stream.period.value if i < last else 1
        own = own if i == last or i == job.stream.axis else 0
        lowest += (taps[i] + tl.where(attempt == 0, 0, own) * step,)
        high = taps[i] + tl.where(attempt == 0, job.axes[i].chunk - 1, own) * step
        highest += (tl.minimum(high, job.axes[i].filter - 1),)
    return lowest, highest


@triton.jit
def banded_weight(job: Job, T: Tools, epilogue: Hook, targets: tl.tuple, chunk_taps: tl.tensor) -> None:
    """dy has no padding, so a NaN in x must not meet the zeros around it. A slice that comes out non-finite is summed
    again for each tap, from only the positions which that tap reads."""
    await_inputs(job.overlap)
    part, chunk, lane = unravel(tl.program_id(0), job.programs)
    taps, attempt, attempts = segments.first_taps(job, chunk), 0, 1
    while attempt < attempts:
        lowest, highest = _span(job, taps, attempt)
        sums = _sum_slice(job, T, part, lane, taps, lowest, highest)
        total = sums[0]
        for i in tl.static_range(1, len(sums)):
            total += sums[i]
        if (attempt == 0) & is_spoilt(total):
            attempts += chunk_taps
        else:
            _store_taps(job, T, epilogue, targets, part, lane, taps, sums, (lowest, highest), attempt)
        attempt += 1
