"""Merge the tiles' counts, means and centred squares into a variance and a mean, in a fixed order.

A sum of plain squares would cancel wherever the mean is large beside the spread.
"""

from dataclasses import replace

import triton
import triton.language as tl

from ...problem.strided import Strided
from ...runtime.steps import Integer, Launch
from ..family import Recipe, cdiv
from . import arguments, maths
from .access import View, await_inputs, load

PLANES = 3  # the count, the mean, and the squares about that mean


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
    count = tl.zeros([ROWS, BLOCK], partial.dtype)
    mean, squares = count, count
    for first in range(0, slices, ROWS):  # Chan's update, in each lane
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (True, rows < slices, flat < size)
        more = load(partial, (zero, rows, flat), inside)
        step = load(partial, (zero + 1, rows, flat), inside) - mean
        share = maths.divide(more, tl.maximum(count + more, 1.0))
        squares += load(partial, (zero + 2, rows, flat), inside) + step * share * step * count
        mean, count = mean + step * share, count + more

    total = tl.sum(count, 0, keep_dims=True)
    shares = count / tl.maximum(total, 1.0)
    centre = tl.sum(shares * mean, 0, keep_dims=True)
    centre += tl.sum(shares * (mean - centre), 0, keep_dims=True)  # which makes the mean of a constant exact
    spread = tl.sum(squares + count * (mean - centre) * (mean - centre), 0, keep_dims=True)
    planes = (spread / total, centre) if FINAL else (total, centre, spread)
    for i in tl.static_range(len(planes)):
        tl.store(merged.pointer + i * merged.strides[0] + flat, planes[i], flat < size)


def merge(recipe: Recipe, partial: Strided, slices: int, merged: Strided, size: int, shape: tuple[int, int]) -> None:
    """Both tensors are dense. `merged` is scratch for more merging, or else the result. `shape` is a program's."""
    device, final = recipe.device, merged.slot != partial.slot
    args = (
        arguments.view(replace(partial, sizes=(PLANES, slices, size), strides=(slices * size, size, 1)), device, 2),
        arguments.view(replace(merged, sizes=(PLANES - final, size), strides=(size, 1)), device, 1),
        Integer(slices, wide=slices >= 2**30),
        arguments.vector_length(size),
        *map(tl.constexpr, (final, *shape, device.overlaps_launches)),
    )
    recipe.steps.append(Launch("reduce", merge_moments, cdiv(size, shape[1]), args, {"num_warps": 8}))
