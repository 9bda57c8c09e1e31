"""How backward weight's tiles become the result: at once if they were summed whole, else through pieces."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.access import await_inputs, finish, unravel
from ..common.fragments import grid
from . import stream_k
from .pipeline import Config

# Pieces a power of two apart would share a few sets of L1, and be read one after another.
PIECE_GAP = tl.constexpr(160)


class Filter(NamedTuple):
    """How tiles cover the result, and what becomes of it."""

    counts: Any  # divisors: groups, row tiles, column tiles
    chunks: Any  # divisors: chunks of one tap's channels, then taps along each axis
    last_chunk: Any
    filters: Any
    channels: Any
    epilogue: Any
    targets: Any  # like the epilogue, None in a kernel that leaves only pieces


@triton.jit
def _deliver(
    result: Filter,
    value: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    chunk: tl.tensor,
    within: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Finish some `rows` of one chunk."""
    digits = unravel(chunk, result.chunks)
    columns = digits[0] * WIDTH + within
    index, inside = (group, rows, columns), (True, rows < result.filters, columns < result.channels)
    for axis in tl.static_range(1, len(digits)):
        index, inside = index + (digits[axis],), inside + (True,)
    finish(result.epilogue, result.targets, (value,), index, inside, index)


@gluon.constexpr_function
def _in_fours(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """An accumulator after one shuffle: a thread holds four neighbours, and so a row of halves fills a sector."""
    across = [[0, 1 << bit] for bit in (0, 1, *range(4, columns.bit_length() - 1))]
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    last_warp = 3 + warps.bit_length()
    registers, lanes = [*across, down[3], *down[last_warp:]], [[0, 8], [0, 4], *down[:3]]
    return gl.DistributedLinearLayout(registers, lanes, down[4:last_warp], [], [rows, columns])


@gluon.jit
def store_whole(
    result: Filter, slices: gl.tuple, group: gl.tensor, row: gl.tensor, chunk: gl.tensor, C: Config
) -> None:
    layout: gl.constexpr = _in_fours(C.m, C.slice_width, gl.num_warps())
    rows, columns = grid(C.m, C.slice_width, layout)
    for i in gl.static_range(len(slices)):
        _deliver(result, gl.convert_layout(slices[i], layout), group, row + rows, chunk + i, columns, C.slice_width)


@gluon.jit
def store_piece(
    result: Filter, slices: gl.tuple, piece: gl.tensor, row: gl.tensor, chunk: gl.tensor, C: Config
) -> None:
    """A chunk lies in squares of 8 by 8, each of which one warp writes straight from its accumulators."""
    layout: gl.constexpr = slices[0].type.layout
    rows, columns = grid(C.m, C.slice_width, layout)
    start = piece + (rows // 8 * (C.slice_width // 8) + columns // 8) * 64 + rows % 8 * 8 + columns % 8
    for i in gl.static_range(len(slices)):
        wanted = (row + rows < result.filters) & (chunk + i <= result.last_chunk)
        gl.store(start + i * C.m * C.slice_width, slices[i], wanted)


@triton.jit
def add_pieces(
    result: Filter,
    cuts: stream_k.StreamK,
    partial: tl.tensor,
    most: tl.tensor,
    digits: tl.tuple,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes a `BLOCK` of one chunk of a cut tile, from `DEPTH` of its `most` pieces at a time.

    Its `digits` count those three. They are no constants, so one kernel serves all of a layer's tiles.
    """
    await_inputs(True)
    own, chunk, block = unravel(tl.program_id(0), digits)
    chunks, blocks = digits[1].value, digits[2].value
    group, row_tile, column_tile = unravel(cuts.whole + own, result.counts)
    across: tl.constexpr = min(BLOCK // 8, WIDTH)
    down: tl.constexpr = BLOCK // across
    first_row = (row_tile * blocks + block) // (WIDTH // across) * down
    if (first_row < result.filters) & (column_tile * chunks + chunk <= result.last_chunk):
        start = partial + (chunk * blocks + block) * BLOCK + tl.arange(0, BLOCK)[None, :]
        total = tl.zeros([DEPTH, BLOCK], tl.float32)
        for first in range(0, most, DEPTH):
            place, exists = stream_k.places(cuts, own, first + tl.arange(0, DEPTH)[:, None])
            total += tl.load(start + place * (chunks * blocks * BLOCK + PIECE_GAP), exists, 0.0)
        value = tl.sum(total, 0).reshape(down // 8, across // 8, 8, 8).permute(0, 2, 1, 3).reshape(down, across)
        rows = first_row + tl.arange(0, down)[:, None]
        columns = block % (WIDTH // across) * across + tl.arange(0, across)[None, :]
        _deliver(result, value, group, rows, column_tile * chunks + chunk, columns, WIDTH)
