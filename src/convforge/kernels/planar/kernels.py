"""Pointwise convolution of channels-first images: each image is a [channels, pixels] matrix as it lies."""

import triton
import triton.language as tl

from ..common.access import Divisor, Hook, await_inputs, divide, finish, read_factor, unravel
from ..common.products import multiply
from ..common.splits import Split, slice_of


@triton.jit
def planar_taps(
    a: Hook,
    b: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    counts: tl.tuple,
    width: tl.tensor,
    depth: tl.tensor,
    area: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Forward and backward data: [channels of the result] x [pixels of one image]."""
    await_inputs(OVERLAP)
    image, group, pixel_tile, row_tile = unravel(tl.program_id(0), counts)
    rows, pixels = row_tile * M + tl.arange(0, M)[:, None], pixel_tile * N + tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], ACCUMULATOR)
    for first in range(0, depth, K):
        across, down = first + tl.arange(0, K)[None, :], first + tl.arange(0, K)[:, None]
        left = read_factor(b, (group, rows, across, tl.cast(0, tl.int32)), (True, rows < width, across < depth, True))
        right = read_factor(a, (group, image, down, pixels), (True, True, down < depth, pixels < area))
        total = multiply(left, right, total, FACTORS)
    inside = (True, True, rows < width, pixels < area)
    finish(epilogue, targets, (total,), (group, image, rows, pixels), inside, (group, image, row_tile, pixel_tile))


@triton.jit
def planar_weight(
    x: Hook,
    dy: Hook,
    epilogue: Hook,
    targets: tl.tuple,
    split: Split,
    counts: tl.tuple,
    steps: Divisor,
    filters: tl.tensor,
    channels: tl.tensor,
    area: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    FACTORS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Backward weight: [channels of dy] x [channels of x]. An image takes `steps`."""
    await_inputs(OVERLAP)
    part, group, row_tile, column_tile = unravel(tl.program_id(0), counts)
    rows, columns = row_tile * M + tl.arange(0, M)[:, None], column_tile * N + tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], ACCUMULATOR)
    first, count = slice_of(split, part)
    for step in range(count):
        image, piece = divide(first + step, steps)
        across, down = piece * K + tl.arange(0, K)[None, :], piece * K + tl.arange(0, K)[:, None]
        left = read_factor(dy, (group, image, rows, across), (True, True, rows < filters, across < area))
        right = read_factor(x, (group, image, columns, down), (True, True, columns < channels, down < area))
        total = multiply(left, right, total, FACTORS)
    index = (part * counts[1].value + group, rows, columns, tl.cast(0, tl.int32))
    finish(epilogue, targets, (total,), index, (True, rows < filters, columns < channels, True), index)
