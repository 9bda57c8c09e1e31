"""Forward and backward data: [segments] x [window], times a matrix that has one row of the filter along its band."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.access import Divisor, Hook, await_inputs, divide, finish, load, put, unravel
from ..common.products import shuffled
from ..common.terms import Terms, add_terms, is_spoilt
from . import segments
from .segments import Job, Tools


class Filter(NamedTuple):
    reversed: tl.constexpr
    reach: Any  # positions of a window that a chunk uses
    chunks: Divisor
    bands: Any  # a view: [matrix, group, row, column], if there are several chunks. Those of one stay in registers


@triton.jit
def _band(
    job: Job, grid: tl.tuple, lane: tl.tensor, taps: tl.tuple, NUMBER: tl.constexpr, REVERSED: tl.constexpr
) -> tl.tensor:
    """The matrix that is so far into the run of a chunk."""
    last: tl.constexpr = len(job.axes) - 1
    group, channel, column = lane * job.shape.groups + grid[0], grid[1] % job.shape.depth, grid[2] % job.shape.columns
    source = grid[1] // job.shape.depth + (NUMBER * job.shape.window if last == 0 else 0)
    offset = source - grid[2] // job.shape.columns * job.axes[last].stride
    along, between = divide(tl.abs(offset), job.axes[last].dilation)
    index, inside = (group, column, channel), (group < job.groups, column < job.columns, channel < job.depth)
    for i in tl.static_range(len(job.axes)):
        tap, exists = taps[i], True
        if i == last:
            tap, exists = tap + along, (offset >= 0) & (between == 0) & (along < job.axes[i].chunk)
        elif i == job.stream.axis:
            tap += NUMBER * job.stream.period.value
        index += (job.axes[i].filter - 1 - tap if REVERSED else tap,)
        inside += (exists & (tap < job.axes[i].filter),)
    return load(job.b, index, inside)


@triton.jit
def write_bands(job: Job, filters: Filter, SHUFFLED: tl.constexpr) -> None:
    await_inputs(job.overlap)
    number = tl.program_id(0)
    groups = tl.arange(0, job.shape.groups)[:, None, None]
    rows = tl.arange(0, job.shape.window * job.shape.depth)[None, :, None]
    grid = (groups, rows, tl.arange(0, job.shape.block * job.shape.columns)[None, None, :])
    lane, chunk = divide(number, filters.chunks)
    taps = segments.first_taps(job, chunk)
    for i in tl.static_range(job.stream.run):
        band = _band(job, (groups, shuffled(rows) if SHUFFLED else rows, grid[2]), lane, taps, i, filters.reversed)
        put(filters.bands, band, (number * job.stream.run + i,) + grid, (True, True, True, True))


@triton.jit
def _slot_of_run(T: Tools, filters: Filter, turn: tl.tensor, rows: tl.tuple) -> tl.tuple:
    """Its number, and whether this turn fills it. Chunks that all fit the ring stay there."""
    slots: tl.constexpr = T.other_ring.shape[0]
    row, chunk = divide(turn, filters.chunks)
    stays = filters.chunks.value <= slots
    return tl.where(stays, chunk, turn & (slots - 1)), (row == rows[0]) | ~stays


@triton.jit
def _send(
    job: Job, T: Tools, filters: Filter, lane: tl.tensor, tile: tl.tensor, turn: tl.tensor, rows: tl.tuple
) -> tl.tensor:
    """Turns count through the chunks, and then the rows. `rows` has the first of those, and their end."""
    row, chunk = turn, tl.cast(0, tl.int32)
    if filters.bands is not None:
        row, chunk = divide(turn, filters.chunks)
    if T.other_ring is not None:
        slot, fresh = _slot_of_run(T, filters, turn, rows)
        if fresh:
            first = (lane * filters.chunks.value + chunk) * job.stream.run
            T.send_run(T.other_ring.index(slot), filters.bands, first, job.stream.run * job.shape.block)
    bounds, taps = [(0, axis.source) for axis in job.axes], segments.first_taps(job, chunk)
    index, inside = segments.windows(job, T, lane, tile, row, taps, bounds, filters.reach)
    return T.send(T.ring, turn, job.a, index, (inside[0], inside[1] & (row < rows[1])) + inside[2:])


@triton.jit
def _take_turn(
    job: Job,
    T: Tools,
    filters: Filter,
    lane: tl.tensor,
    tile: tl.tensor,
    turn: tl.tensor,
    rows: tl.tuple,
    held: tl.tensor,
    bands: tl.tuple,
    sums: tl.tuple,
) -> tl.tuple:
    sources, grown = T.receive(T.ring, turn, held, T.sources, T.ahead - 1), ()
    held = _send(job, T, filters, lane, tile, turn + T.ahead, rows)
    left = T.convert(segments.by_group(sources, job.shape.groups), T.left)
    if T.other_ring is not None:
        slot, fresh = _slot_of_run(T, filters, turn, rows)
        grown = T.multiply_run(left, T.other_ring.index(slot), sums, fresh)
    else:
        for i in tl.static_range(len(sums) - 1, -1, -1):  # each may take the registers that the last has left
            if filters.bands is None:
                band = bands[i]
            else:
                number = (lane * filters.chunks.value + divide(turn, filters.chunks)[1]) * len(sums) + i
                band = load(filters.bands, (number,) + T.grid(T.right), (True, True, True, True))
            grown = (T.multiply(left, band, sums[i]),) + grown
    return held, grown


@triton.jit
def _in_pairs(sums: tl.tensor) -> tl.tensor:
    """Which take half the registers."""
    even, odd = sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2).split()
    return even + odd


@triton.jit
def _sum_again(
    job: Job, T: Tools, epilogue: Hook, targets: tl.tuple, exact: Terms, part: tl.tensor, lane: tl.tensor
) -> None:
    first_tile, end_tile = segments.tiles_of(job, part)
    for tile in range(first_tile, end_tile):
        first, end = segments.steps_of(job, part, tile)
        for step in range(first, end):
            index, inside = segments.place(job, T, lane, tile, step)
            ours = (True, inside[0] & inside[1], inside[0] & inside[2])
            value = add_terms(exact, T.results.to(tl.float32), index, ours)
            finish(epilogue, targets, (value,), index, inside, index)


@triton.jit
def banded_taps(job: Job, T: Tools, filters: Filter, epilogue: Hook, targets: tl.tuple, exact: Terms) -> None:
    """`sums[i]` belongs to the step that began i rows ago.

    A band spreads a NaN over its whole block, so `probe` watches for one, and the slice is then summed again.
    """
    await_inputs(job.overlap)
    part, _, lane = unravel(tl.program_id(0), job.programs)
    run: tl.constexpr = job.stream.run
    zero, bands, probe = tl.cast(0, tl.int32), (), _in_pairs(T.sums)
    for i in tl.static_range(run if filters.bands is None else 0):
        bands += (_band(job, T.grid(T.right), lane, [zero for _ in job.axes], i, filters.reversed),)
    chunks = 1 if filters.bands is None else filters.chunks.value
    first_tile, end_tile = segments.tiles_of(job, part)
    for tile in range(first_tile, end_tile):
        first, end = segments.steps_of(job, part, tile)
        rows, sums = (tl.maximum(first, job.stream.rows[0]), end + run - 1), ()
        for _number in tl.static_range(run):
            sums += (T.sums,)
        for early in tl.static_range(T.ahead):
            held = _send(job, T, filters, lane, tile, rows[0] * chunks + early, rows)
        for row in range(rows[0], rows[1]):
            sums = (T.sums,) + sums[: run - 1]
            for chunk in range(chunks):
                turn = tl.cast(row * chunks + chunk, tl.int32)
                held, sums = _take_turn(job, T, filters, lane, tile, turn, rows, held, bands, sums)
            if row - (run - 1) >= first:
                probe += _in_pairs(sums[run - 1]) * 0.0
                index, inside = segments.place(job, T, lane, tile, row - (run - 1))
                value = T.convert(segments.by_segment(sums[run - 1], job.shape.block), T.results)
                finish(epilogue, targets, (value,), index, inside, index)
        T.settle(T.ring)
    if is_spoilt(probe):
        _sum_again(job, T, epilogue, targets, exact, part, lane)
