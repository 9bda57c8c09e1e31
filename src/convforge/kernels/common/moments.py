"""Merge the tiles' counts, means and centred squares into a variance and a mean, in a fixed order.

A sum of plain squares would cancel wherever the mean is large beside the spread.
"""

from dataclasses import replace

import triton
import triton.language as tl

from ...problem.strided import Strided
from ...runtime.steps import Integer, Launch
from ..family import PlanBuilder, cdiv
from . import arguments
from .access import View, await_inputs, load

PLANES = 3  # the count, the mean, and the squares about that mean


@triton.jit
def absorb(moments: tl.tuple, more: tl.tuple) -> tl.tuple:
    """Chan's update, in each lane."""
    count, mean, squares = moments
    # Only the first share must be exact: the later ones scale a difference of means.
    step, share = more[1] - mean, tl.where(count == 0, 1.0, more[0] / tl.maximum(count + more[0], 1.0))
    return count + more[0], mean + step * share, squares + more[2] + step * (share * count) * step


@triton.jit
def total(value: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if COLUMNS:
        value = tl.sum(value, 1, keep_dims=True)
    if ROWS:
        value = tl.sum(value, 0, keep_dims=True)
    return value


@triton.jit
def combine(moments: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The lanes' moments, over those sides of their tile."""
    count, mean, squares = moments
    whole = total(count, ROWS, COLUMNS)
    shares = count / tl.maximum(whole, 1.0)
    centre = total(shares * mean, ROWS, COLUMNS)
    centre += total(shares * (mean - centre), ROWS, COLUMNS)  # which makes the mean of a constant exact
    return whole, centre, total(squares + count * (mean - centre) * (mean - centre), ROWS, COLUMNS)


@triton.jit
def merge_moments(
    partial: View,
    merged: View,
    slices: tl.tensor,
    size: tl.tensor,
    FINAL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`partial` is [plane, slice, element]. `merged` gets such planes, or if `FINAL` the variance and the mean."""
    await_inputs(OVERLAP)
    flat, zero = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.cast(0, tl.int32)
    nothing = tl.zeros([ROWS, BLOCK], partial.dtype)
    moments = (nothing, nothing, nothing)
    for first in range(0, slices, ROWS):
        rows, more = first + tl.arange(0, ROWS)[:, None], ()
        for i in tl.static_range(len(moments)):
            more += (load(partial, (zero + i, rows, flat), (True, rows < slices, flat < size)),)
        moments = absorb(moments, more)
    count, centre, spread = combine(moments, True, False)
    planes = (spread / count, centre) if FINAL else (count, centre, spread)
    for i in tl.static_range(len(planes)):
        tl.store(merged.pointer + i * merged.strides[0] + flat, planes[i], flat < size)


def merge(
    builder: PlanBuilder, partial: Strided, slices: int, merged: Strided, size: int, shape: tuple[int, int]
) -> None:
    """Both tensors are dense. `merged` is scratch for more merging, or else the result. `shape` is a program's."""
    device, final = builder.device, merged.slot != partial.slot
    args = (
        arguments.view(replace(partial, sizes=(PLANES, slices, size), strides=(slices * size, size, 1)), device, 2),
        arguments.view(replace(merged, sizes=(PLANES - final, size), strides=(size, 1)), device, 1),
        Integer(slices, wide=slices >= 2**30),
        arguments.vector_length(size),
        *map(tl.constexpr, (final, *shape, device.overlaps_launches)),
    )
    builder.steps.append(Launch("reduce", merge_moments, cdiv(size, shape[1]), args, {"num_warps": 8}))
