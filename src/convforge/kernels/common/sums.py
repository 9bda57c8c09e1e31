"""Sums that span several programs. Each writes a slice of its own, and a second kernel adds the
slices in a fixed order, so the result has the same bits every time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from ...problem import dtypes
from ...problem.expression import ElementwiseProblem, Expression, Fused, Result
from ...problem.strided import Strided, memory_order
from ...runtime.steps import Integer, Launch
from ..family import PlanBuilder, cdiv, next_power_of_2
from . import arguments, axes, moments
from .access import Hook, Target, await_inputs, finish, load, unravel

_SLICES_FOR_EACH_SUM = 8  # past which the few programs that add them take longer than one more launch
_WAYS = 64  # slices that a last launch adds in one round


@triton.jit
def add_slices(
    partials: tl.tuple,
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
    program = tl.program_id(0).to(tl.int64) if partials[0].wide else tl.program_id(0)
    flat = program * BLOCK + tl.arange(0, BLOCK)[None, :]
    totals = ()
    for i in tl.static_range(len(partials)):
        totals += (tl.zeros([ROWS, BLOCK], partials[i].dtype),)
    for first in range(0, slices, ROWS):
        rows, added = first + tl.arange(0, ROWS)[:, None], ()
        for i in tl.static_range(len(partials)):
            added += (totals[i] + load(partials[i], (rows, flat), (rows < slices, flat < size)),)
        totals = added
    index, sums = unravel(flat, sizes), ()
    for i in tl.static_range(len(totals)):
        sums += (tl.sum(totals[i], 0, keep_dims=True),)
    finish(epilogue, targets, sums, index, [flat < size for _ in index], index)


def _block_shape(size: int, processors: int) -> tuple[int, int]:
    """Rows and columns of a program. Few sums spread over the GPU by taking many slices at once."""
    columns = min(max(next_power_of_2(size // (2 * processors)), 8), 512, max(next_power_of_2(size), 2))
    return (2048 if columns > 8 else 8192) // columns, columns


def add_up(builder: PlanBuilder, partial: Strided, slices: int, order: Sequence[int], then: ElementwiseProblem) -> None:
    """Add `slices` dense tensors, each with its axes in `order`, and run `then` on the total."""
    _add_each(builder, [partial], slices, order, then)


def _add_each(
    builder: PlanBuilder, partials: Sequence[Strided], slices: int, order: Sequence[int], then: ElementwiseProblem
) -> None:
    size, device = math.prod(then.sizes), builder.device
    then = axes.regroup(then, axes.mergeable(then, order) or [[]])
    stacks = [replace(partial, sizes=(slices, size), strides=(size, 1)) for partial in partials]
    wide = stacks[0].span >= 2**30
    rows, block = _block_shape(size, device.processors)
    last = len(then.sizes) - 1
    with routed(builder, then.sizes, then.results, vector_axis=last) as targets:
        args = (
            tuple(arguments.view(stack, device, 1)._replace(wide=tl.constexpr(wide)) for stack in stacks),
            Integer(slices, wide=wide),
            arguments.vector_length(size),
            tuple(arguments.divisor(length, wide) for length in then.sizes),
            arguments.epilogue_hook(then.function, device, last),
            targets,
            *map(tl.constexpr, (max(rows // next_power_of_2(len(stacks)), 1), block, device.overlaps_launches)),
        )
        builder.steps.append(Launch("reduce", add_slices, cdiv(size, block), args, {"num_warps": 8}))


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


def _reduce(
    builder: PlanBuilder, results: Sequence[Result], partials: Sequence[Strided], slices: int, order: Sequence[int]
) -> None:
    first = results[0].tensor
    if results[0].moments:
        size = math.prod(first.sizes)
        rows, block = _block_shape(size, builder.device.processors)
        moments.merge(builder, partials[0], slices, first, size, (rows // 2, block))  # a lane has three sums
    else:
        totals = tuple(Result(result.tensor) for result in results)
        copying = ElementwiseProblem(first.sizes, Fused(Expression.identity(first.dtype)), totals)
        _add_each(builder, partials, slices, order, copying)


def _complete(
    builder: PlanBuilder, results: Sequence[Result], partials: Sequence[Strided], slices: int, order: Sequence[int]
) -> None:
    """Plain sums of one shape share their launches. Moments come alone."""
    size = math.prod(results[0].tensor.sizes)
    if (ways := _side_by_side(slices, size, builder.device.processors)) > 1:
        fewer = [_partial(builder, result, (ways * size,), (0,)) for result in results]
        steps = [replace(result, tensor=tensor) for result, tensor in zip(results, fewer, strict=True)]
        _reduce(builder, steps, partials, slices // ways, (0,))
        partials, slices = fewer, ways
    _reduce(builder, results, partials, slices, order)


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
    targets = []
    pending: dict[Any, list[tuple[Result, Strided]]] = {}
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
            slices = math.prod(lengths[axis] for axis in result.summed)
            alike = slices, tuple(kept), result.tensor.sizes, result.moments and len(targets) + 1
            pending.setdefault(alike, []).append((result, tensor))
        targets.append(arguments.target(tensor, builder.device, vector_axis, folds, plane))
    yield tuple(targets)
    for (slices, order, *_), pairs in pending.items():
        _complete(builder, [result for result, _ in pairs], [partial for _, partial in pairs], slices, order)
