"""Sums that span several programs. Each writes a slice of its own, and a second kernel adds the
slices in a fixed order, so the result has the same bits every time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from ...problem import dtypes
from ...problem.expression import ElementwiseProblem, Expression, Fused, Result
from ...problem.strided import Strided, memory_order
from ...runtime.steps import Integer, Launch
from ..family import PlanBuilder, cdiv, next_power_of_2
from . import arguments, axes, moments
from .access import Hook, Target, View, await_inputs, finish, load, unravel

_SLICES_FOR_EACH_SUM = 8  # past which the few programs that add them take longer than one more launch
_WAYS = 64  # slices that a last launch adds in one round


@triton.jit
def add_slices(
    partial: View,
    slices: tl.tensor,
    size: tl.tensor,
    sizes: tl.tuple,
    epilogue: Hook,
    targets: tl.tuple,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program = tl.program_id(0).to(tl.int64) if partial.wide else tl.program_id(0)
    flat = program * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([ROWS, BLOCK], partial.dtype)
    for first in range(0, slices, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        total += load(partial, (rows, flat), (rows < slices, flat < size))
    index = unravel(flat, sizes)
    finish(epilogue, targets, (tl.sum(total, 0, keep_dims=True),), index, [flat < size for _ in index], index)


def _block_shape(size: int, processors: int) -> tuple[int, int]:
    """Rows and columns of a program. Few sums spread over the GPU by taking many slices at once."""
    columns = min(max(next_power_of_2(size // (2 * processors)), 8), 512, max(next_power_of_2(size), 2))
    return (2048 if columns > 8 else 8192) // columns, columns


def add_up(builder: PlanBuilder, partial: Strided, slices: int, order: Sequence[int], then: ElementwiseProblem) -> None:
    """Add `slices` dense tensors, each with its axes in `order`, and run `then` on the total."""
    size = math.prod(then.sizes)
    then = axes.regroup(then, axes.mergeable(then, order) or [[]])
    stacked = replace(partial, sizes=(slices, size), strides=(size, 1))
    wide = stacked.span >= 2**30
    rows, block = _block_shape(size, builder.device.processors)
    last = len(then.sizes) - 1
    with routed(builder, then.sizes, then.results, vector_axis=last) as targets:
        args = (
            arguments.view(stacked, builder.device, 1)._replace(wide=tl.constexpr(wide)),
            Integer(slices, wide=wide),
            arguments.vector_length(size),
            tuple(arguments.divisor(length, wide) for length in then.sizes),
            arguments.epilogue_hook(then.function, builder.device, last),
            targets,
            *map(tl.constexpr, (rows, block, builder.device.overlaps_launches)),
        )
        builder.steps.append(Launch("reduce", add_slices, cdiv(size, block), args, {"num_warps": 8}))


def _copy_to(total: Strided) -> ElementwiseProblem:
    return ElementwiseProblem(total.sizes, Fused(Expression.identity(total.dtype)), (Result(total),))


def _side_by_side(slices: int, size: int, processors: int) -> int:
    """Few sums of very many slices would keep few processors busy. So many slices are then first taken as one."""
    if slices < _SLICES_FOR_EACH_SUM * max(size, _WAYS) or size >= 16 * processors:
        return 1
    most = min(slices // 16, max(_WAYS, 2048 // size))
    return next((ways for ways in range(most, 1, -1) if slices % ways == 0), 1)


@dataclass(frozen=True)
class Tiling:
    """Which axes run along the two sides of a kernel's tile, and how many tiles cover each axis."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    counts: tuple[int, ...]


def _folds(side: Sequence[int], result: Result, sizes: Sequence[int], counts: Sequence[int]) -> bool:
    """A side can be summed inside the tile unless it runs along an axis that the result keeps."""
    kept = [axis for axis in side if axis not in result.summed]
    return len(kept) < len(side) and all(counts[axis] == sizes[axis] for axis in kept)


def _partial(builder: PlanBuilder, result: Result, sizes: Sequence[int], order: Sequence[int]) -> Strided:
    """Scratch for the slices of a result. That of moments is the first of its planes."""
    planes = moments.PLANES if result.moments else 1
    stack = builder.scratch(dtypes.widened(result.tensor.dtype), (planes, *sizes), (0, *(1 + axis for axis in order)))
    alignment = math.gcd(stack.alignment, stack.strides[0] * stack.dtype.itemsize)
    return replace(stack, sizes=stack.sizes[1:], strides=stack.strides[1:], alignment=alignment)


def _complete(
    builder: PlanBuilder, result: Result, partial: Strided, slices: int, order: Sequence[int], to: Strided
) -> None:
    if result.moments:
        size = math.prod(to.sizes)
        rows, block = _block_shape(size, builder.device.processors)
        moments.merge(builder, partial, slices, to, size, (rows // 2, block))  # a lane has three sums
    else:
        add_up(builder, partial, slices, order, _copy_to(to))


@contextmanager
def routed(
    builder: PlanBuilder,
    sizes: Sequence[int],
    results: Sequence[Result],
    tiling: Tiling | None = None,
    vector_axis: int | None = arguments.CHANNELS,
) -> Iterator[tuple[Target, ...]]:
    """The targets for a kernel launched inside the block; on leaving it, the sums are completed."""
    tiling = tiling or Tiling((), (), tuple(sizes))
    targets, pending = [], []
    for result in results:
        tensor = result.tensor
        folds = [_folds(side, result, sizes, tiling.counts) for side in (tiling.rows, tiling.columns)]
        plane = 0
        if result.summed or result.moments:  # regrouping drops axes of length 1
            folded = (*(tiling.rows if folds[0] else ()), *(tiling.columns if folds[1] else ()))
            lengths = [tiling.counts[axis] if axis in folded else size for axis, size in enumerate(sizes)]
            kept = [axis for axis in memory_order(tensor.strides) if axis not in result.summed]
            tensor = _partial(builder, result, lengths, [*result.summed, *kept])
            plane = math.prod(lengths) * result.moments
            pending.append((tensor, math.prod(lengths[axis] for axis in result.summed), kept, result))
        targets.append(arguments.target(tensor, builder.device, vector_axis, folds, plane))
    yield tuple(targets)
    for partial, slices, order, result in pending:
        if (ways := _side_by_side(slices, size := math.prod(result.tensor.sizes), builder.device.processors)) > 1:
            fewer = _partial(builder, result, (ways * size,), (0,))
            _complete(builder, result, partial, slices // ways, (0,), fewer)
            partial, slices = fewer, ways
        _complete(builder, result, partial, slices, order, result.tensor)
