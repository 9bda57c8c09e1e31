"""Swapped factors: a pointwise layer on channels-first images, as one whose channels are their pixels.

An image is a [channels, pixels] matrix as it lies. Forward and in backward data it serves as the filter of a group,
and the filter as an image that all groups share. Backward weight sums over the pixels, so there the images are taps.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels import cost
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.planes import PIXELS, flattened, is_pointwise
from ..kernels.common.staging import copy_into
from ..kernels.family import PlanBuilder, Refusal, cdiv
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import SECTOR_BYTES, VECTOR_BYTES
from ..problem.window import Axis
from ..runtime.device import Device
from .rewrite import Rewrite, seen_as

_FEW_ROWS, _MANY_ROWS = 64, 256  # of the shortest tile, and of the tallest
_LINE_BYTES = 128
_SMALL_FILTER_BYTES = 1 << 19
_BRIEF_BYTES = 20_000_000  # of a call, up to which one more launch costs more than a slow filter does


def _needs_copy(problem: ConvProblem) -> bool:
    """Every processor reads the filter for each tile. That is slow if its rows share sectors, or end inside a tile."""
    tensor = problem.b.tensor
    axes = (CHANNELS, 1) if tensor.dtype.itemsize == 2 else (CHANNELS,)  # wgmma transposes only 16 bits
    along = next((axis for axis in axes if tensor.contiguous_along(axis)), None)
    if problem.b.prologue or along is None or tensor.vector_bytes(along) < VECTOR_BYTES:
        return True
    ragged = tensor.sizes[1] % _FEW_ROWS and tensor.bytes < _SMALL_FILTER_BYTES
    splits_sectors = tensor.sizes[along] * tensor.dtype.itemsize % SECTOR_BYTES
    return bool(ragged or splits_sectors) and problem.bytes > _BRIEF_BYTES


@contextmanager
def _taps(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    filters = problem.b.tensor
    if _needs_copy(problem):
        rows = cdiv(problem.columns, _MANY_ROWS) * _MANY_ROWS
        borders = {1: Axis(problem.columns, rows, 1)} if rows > problem.columns else {}
        pitch = _LINE_BYTES // filters.dtype.itemsize
        filters = builder.scratch(filters.dtype, (1, rows, problem.depth, 1), channels_last(4), pitch)
        copy_into(builder, problem.b, filters, borders, -1)
    shared = filters.permuted((0, 0, CHANNELS, 1))
    yield replace(
        seen_as(problem, lambda tensor: tensor.permuted((1, 0, PIXELS, CHANNELS)), [(1,), (0,), (3,), (2,)]),
        direction=Direction.FORWARD,
        window=(Axis(filters.sizes[1], problem.columns, 1),),
        a=Operand(replace(shared, sizes=(problem.batch, *shared.sizes[1:]))),
        b=problem.a.mapped(lambda tensor: tensor.permuted((1, PIXELS, CHANNELS, 0))),
    )


@contextmanager
def _weight(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    yield replace(
        seen_as(problem, lambda tensor: tensor.permuted((0, 0, CHANNELS, PIXELS, 1)), [(0,), (4,), (2,), (3,)]),
        direction=Direction.FORWARD,
        window=(Axis(problem.batch, 1, problem.batch), Axis(problem.sizes[1], problem.sizes[1], 1)),
        a=problem.b.mapped(lambda tensor: tensor.permuted((0, 0, PIXELS, 1, CHANNELS))),
        b=problem.a.mapped(lambda tensor: tensor.permuted((0, CHANNELS, PIXELS, 1, 0))),
    )


def rewrites(given: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    problem = flattened(given) if is_pointwise(given) and given.groups == 1 and not given.slices else None
    if problem is None:
        return [Refusal("swapped", "it is for 1x1 filters at stride 1 without padding, in one group")]
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    read = [problem.a, problem.b][: 1 + weight]
    images = [factor.tensor for factor in read] + [r.tensor for r in problem.results[:1] if not weight and not r.summed]
    if any(factor.prologue for factor in read) or any(
        tensor.strides[PIXELS] != 1 or tensor.vector_bytes(PIXELS) < VECTOR_BYTES for tensor in images
    ):
        return [
            Refusal(
                "swapped",
                f"it needs channels-first images whose planes start on {VECTOR_BYTES} bytes, and no prologue on them",
            )
        ]
    around = functools.partial(_weight if weight else _taps, problem=problem)
    rows = problem.sizes[1 if weight else CHANNELS]
    # With few results to a pixel, memory binds and the planar family does as well. Its rate counts memory.
    size = problem.dtype.itemsize
    streams = size <= 2 if weight else rows * max(size, 2) <= 2 * _FEW_ROWS
    moved = cost.Work(memory=streams * (max(rows, 16) + max(problem.depth, 16)) * size)
    streaming = cost.shared_seconds(moved, cost.STREAMING, device)
    copying = cost.PASS_SECONDS * (not weight and _needs_copy(problem))
    return [Rewrite("swapped_{}", around, max(rows, _FEW_ROWS) / problem.pixels, streaming, copying)]
