"""The thin kernels in plain Triton."""

import triton
import triton.language as tl

from ..common.access import Hook, await_inputs, finish, read_factor, unravel
from ..common.products import multiply
from ..common.splits import slice_of
from ..common.taps import Schedule, locate, place
from .gather import Fold, Gradient, gather, in_wide, pixels_of, read_filter, store_gradient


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
        left = gather(a, schedule.axes, tile.group, (index[1],) + index[3:], first + tl.arange(0, K)[None, :], fold)[0]
        right = read_filter(b, schedule.axes, tile.group, columns, width, first + tl.arange(0, K)[:, None], fold)
        total = multiply(left, right, total, FACTORS)
    finish(epilogue, targets, (total,), index, inside, numbers)


@triton.jit
def thin_weight(
    job: Gradient,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program = unravel(tl.program_id(0), job.counts)
    part, group, row_tile = program
    across, down = row_tile * M + tl.arange(0, M)[None, :], row_tile * M + tl.arange(0, M)[:, None]
    first, boxes = slice_of(job.split, part)
    totals = ()
    for _ in tl.static_range(0, job.fold.terms, N):
        totals += (tl.zeros([M, N], ACCUMULATOR),)
    for step in range(boxes):
        pixel = pixels_of(job.axes, first + step, tl.arange(0, K)[:, None])
        left, grown = tl.trans(read_factor(job.wide, *in_wide(job.axes, group, pixel, across, job.width))), ()
        for i in tl.static_range(len(totals)):
            right = gather(job.thin, job.axes, group, pixel, tl.arange(0, N)[None, :] + i * N, job.fold)[0]
            grown += (multiply(left, right, totals[i], FACTORS),)
        totals = grown
    for i in tl.static_range(len(totals)):
        store_gradient(job, totals[i], program, tl.arange(0, N)[None, :] + i * N, down, K)
