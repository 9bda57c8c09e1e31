"""Fit a problem to the banded kernels."""

import math
from dataclasses import replace
from typing import Any

import triton.language as tl

from ...problem.conv import ConvProblem, Operand
from ...problem.expression import Result
from ...problem.geometry import Direction
from ...problem.strided import Strided, memory_order
from ...problem.window import Axis
from ...runtime.device import Device, register_limit
from ...runtime.steps import Integer, Launch, map_leaves
from ..common import arguments, splits
from ..common.access import View
from ..common.arguments import CHANNELS, GROUPS, image_order
from ..common.staging import copy_into, put_in_place, repeats_input, stage
from ..common.sums import routed
from ..common.terms import terms
from ..family import PlanBuilder, cdiv
from .segments import BandAxis, Job, Shape, Stream
from .taps import Filter, banded_taps, write_bands
from .tiling import VECTOR, BandTiling, Course, vector_axis
from .weight import banded_weight


def _view(tensor: Strided, device: Device) -> View:
    """Along an image's axis, alignment changes with its size and would cost compiles."""
    if (axis := vector_axis(tensor)) is not None:
        return arguments.view(tensor, device, axis)
    return arguments.unaligned(arguments.view(tensor, device, len(tensor.sizes) - 1))


def _plain(builder: PlanBuilder, tiling: BandTiling) -> ConvProblem:
    """Without prologues or repeated padding. A tile of one group needs its images channels-first."""
    problem, lone = tiling.problem, tiling.tile.groups == 1
    a, b = problem.a, problem.b

    def copy(operand: Operand, window: Any = ()) -> Operand:
        last = not lone and vector_axis(operand.tensor) is not None
        return stage(builder, operand, image_order(len(problem.sizes), last), window)

    def crossed(operand: Operand) -> bool:
        return lone and vector_axis(operand.tensor) is not None

    if repeats_input(problem) or ((a.prologue or crossed(a)) and not tiling.is_padded):
        a = copy(a, problem.window)
    if b.prologue or (tiling.is_weight and crossed(b)):
        b = copy(b)
    return replace(problem, a=a, b=b, window=tuple(axis.padded() for axis in problem.window))


def _padded_copy(builder: PlanBuilder, image: Operand, course: Course) -> tuple[Strided, Course]:
    *outer, length = image.tensor.sizes
    room = max(cdiv(course.left + length, VECTOR), 1) * VECTOR
    copy = builder.scratch(image.tensor.dtype, (*outer, room), image_order(len(outer) + 1, last=False))
    copy_into(builder, image, copy, {len(outer): Axis(length, room, 1, left=course.left)}, len(outer))
    return copy, replace(course, source=room, left=0)


def _job(builder: PlanBuilder, tiling: BandTiling) -> Job:
    problem, tile, device, courses, unit = tiling.problem, tiling.tile, builder.device, list(tiling.courses), 1
    if tiling.is_padded:
        copy, courses[-1] = _padded_copy(builder, problem.a, courses[-1])
        a, unit = arguments.view(copy, device, len(copy.sizes) - 1), VECTOR
    else:
        a = _view(problem.a.tensor, device)

    def axis(i: int, course: Course) -> BandAxis:
        """From these multiples, the compiler sees that a padded copy's windows start on vectors."""
        own = unit if i == len(courses) - 1 else 1
        chunk = cdiv(tiling.chunk[i], own) * own if tiling.chunks[i] == 1 else tiling.chunk[i]
        dilation = arguments.divisor(course.dilation)
        return BandAxis(
            course.length,
            Integer(course.source, own),
            course.stride,
            dilation._replace(value=Integer(course.dilation, math.gcd(own, course.dilation))),
            Integer(course.left, own),
            tl.constexpr(course.spread),
            course.filter,
            Integer(chunk, math.gcd(own, chunk)),
            arguments.divisor(tiling.chunks[i]),
        )

    stream = Stream(
        tl.constexpr(tiling.axis),
        tl.constexpr(tiling.run),
        tl.constexpr(tiling.advance) if tiling.is_signal else tiling.advance,
        arguments.divisor(tiling.phases),
        arguments.divisor(tiling.period),
        arguments.divisor(tiling.steps),
        tiling.rows,
    )
    programs = (tiling.slices, math.prod(tiling.chunks) if tiling.is_weight else 1, tiling.lanes)
    columns = problem.sizes[1 if tiling.is_weight else CHANNELS]
    return Job(
        a,
        _view(problem.b.tensor, device) if tiling.is_weight else arguments.view(problem.b.tensor, device, None),
        tuple(axis(i, course) for i, course in enumerate(courses)),
        stream,
        map_leaves(tl.constexpr, Shape(tile.groups, tile.m, tile.window, tile.block, *tiling.widths)),
        problem.batch,
        tuple(map(arguments.divisor, tiling.counts)),
        tuple(map(arguments.divisor, programs)),
        tiling.all_steps,
        cdiv(tiling.all_steps, tiling.slices),
        arguments.vector_length(problem.groups),
        arguments.vector_length(problem.depth),
        arguments.vector_length(columns),
        tl.constexpr(device.overlaps_launches),
    )


def _launch(builder: PlanBuilder, tiling: BandTiling, body: Any, job: Job, images: list[Strided], *args: Any) -> None:
    """Registers are capped so that `resident` programs fit a processor."""
    warps, spread = tiling.tile.warps, None
    if builder.device.is_gpu:
        from .laid_out import banded as kernel
        from .layouts import spread_of

        spread = spread_of(tiling, *images)
    else:
        from .interpreted import banded as kernel
    registers = register_limit(tiling.tile.resident * 32 * warps)
    programs = math.prod(count.value for count in job.programs)
    args = (tl.constexpr(body), job, args, tl.constexpr(tiling.shapes), spread)
    builder.steps.append(Launch(tiling.tile.name, kernel, programs, args, {"num_warps": warps, "maxnreg": registers}))


def _filter(builder: PlanBuilder, tiling: BandTiling, job: Job) -> Filter:
    tile, last, chunks, (depth, columns) = tiling.tile, tiling.courses[-1], math.prod(tiling.chunks), tiling.widths
    reach = min(tile.window - tiling.slack + (tiling.chunk[-1] - 1) * last.dilation, tile.window)
    reversed = tl.constexpr(tiling.problem.direction is Direction.BACKWARD_DATA)
    filters: Any = Filter(
        reversed, tl.constexpr(tile.window) if tiling.is_padded else reach, arguments.divisor(chunks), None
    )
    if chunks > 1:
        sizes = (tiling.lanes * chunks * tiling.run, tile.groups, tile.window * depth, tile.block * columns)
        bands = arguments.view(builder.scratch(tiling.problem.dtype, sizes, (0, 1, 3, 2)), builder.device, 2)
        strides = tuple(tl.constexpr(getattr(stride, "value", stride)) for stride in bands.strides)
        filters = filters._replace(bands=bands._replace(strides=strides))
        args = (job, filters, tl.constexpr(tiling.queues_bands))
        builder.steps.append(Launch("repack", write_bands, tiling.lanes * chunks, args, {"num_warps": 4}))
    return filters


def build_taps(builder: PlanBuilder, tiling: BandTiling) -> None:
    tiling = replace(tiling, problem=_plain(builder, tiling))
    problem, device = tiling.problem, builder.device
    job = _job(builder, tiling)
    filters, exact = _filter(builder, tiling, job), terms(problem, device)

    def reachable(result: Result) -> Result:
        """A slice may be summed twice, so it cannot be stored over an operand."""
        tensor, lone = result.tensor, tiling.tile.groups == 1
        shared = result.given and any(each.strides == tensor.strides for each in problem.epilogue.operands)
        if result.summed or not (shared or (lone and vector_axis(tensor) is not None)):
            return result
        order = image_order(len(problem.sizes), last=False) if lone else memory_order(tensor.strides)
        return Result(builder.scratch(tensor.dtype, problem.sizes, order))

    results = [*map(reachable, problem.results)]
    image = next((result.tensor for result in results if not result.summed), problem.a.tensor)
    with routed(builder, problem.sizes, results, None, vector_axis(image)) as targets:
        epilogue = arguments.epilogue_hook(problem.epilogue, device, vector_axis(image))
        _launch(builder, tiling, banded_taps, job, [problem.a.tensor, image], filters, epilogue, targets, exact)
    put_in_place(builder, results, problem.results, GROUPS)


def build_weight(builder: PlanBuilder, tiling: BandTiling) -> None:
    tiling = replace(tiling, problem=(problem := _plain(builder, tiling)))
    job = _job(builder, tiling)
    with splits.sliced(builder, problem, tiling.slices) as (epilogue, targets):
        _launch(builder, tiling, banded_weight, job, problem.factors, epilogue, targets, math.prod(tiling.chunk))
