"""Fit a forward or backward-data problem to `tap_gemm`."""

import functools
from dataclasses import dataclass, replace

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments, boxes
from ..common.staging import staged
from ..common.sums import routed
from ..family import Offer, Recipe, Refusal, cdiv
from . import cost, maps, tiles
from .tap_gemm import TapJob, tap_gemm
from .tiles import Shape

_STAGING_BYTES = 32 << 10  # for each consumer; more would cost the largest tiles their fourth stage
_MIN_STAGES = 3
_MAX_FP8_ACCUMULATORS = 96


def _depth_bytes(problem: ConvProblem, shape: Shape) -> int:
    """Of one step: a 128-byte swizzle row, unless a shorter one wastes less of the channels."""
    depth = problem.depth * problem.dtype.itemsize
    if (
        shape.m * shape.n <= 64 * 64 and depth % 256 == 0 and problem.dtype not in dtypes.FP8
    ):  # so small a step would be all barrier
        return 256
    if depth <= 32 or (problem.groups > 1 and depth % 64):
        return 32
    return 64 if cdiv(depth, 64) % 2 and (depth < 512 or problem.groups > 1) else 128


@dataclass(frozen=True)
class Exit:
    """How a tile leaves: one result goes through shared memory and TMA, where its layout allows."""

    slice_width: int
    result: int | None
    residual: int | None  # the epilogue's operand that arrives in the same buffers
    slices: int  # that the buffers hold
    bytes: int


def _exit(problem: ConvProblem, shape: Shape, ring_bytes: int, shared_bytes: int) -> Exit:
    width = min(64, *shape.widths)
    results = [(i, r.tensor) for i, r in enumerate(problem.results) if not r.summed and maps.writes_image(r.tensor)]
    if not results or (problem.groups > 1 and problem.columns % 32):
        return Exit(width, None, None, 1, 0)
    result, tensor = results[0]
    if tensor.dtype.itemsize == 4 or (problem.groups > 1 and problem.columns % width):
        width = 32
    count, slice_bytes = shape.n // width, shape.m * width * tensor.dtype.itemsize * shape.consumers
    for i, operand in enumerate(problem.epilogue.operands):
        fits = tiles.stages(shared_bytes - count * slice_bytes, ring_bytes) >= _MIN_STAGES
        if fits and operand.dtype == tensor.dtype and maps.reads_image(operand):
            return Exit(width, result, i, count, count * slice_bytes)
    count = min(max(_STAGING_BYTES * shape.consumers // slice_bytes, 1), count)
    return Exit(width, result, None, count, count * slice_bytes)


def _build(recipe: Recipe, problem: ConvProblem, shape: Shape) -> None:
    device = recipe.device
    problem = staged(recipe, problem, *maps.needs_staging(problem))
    a, b = problem.a.tensor, problem.b.tensor
    k = _depth_bytes(problem, shape) // problem.dtype.itemsize
    way = _exit(problem, shape, tiles.stage_bytes(problem, shape, k), device.shared_bytes)
    cover = boxes.cover(problem, shape.m, maps.MAX_BOX)
    columns = cdiv(problem.columns, shape.n)
    items = cover.boxes * problem.groups * columns
    pitches = [sweep.phases for sweep in cover.sweeps]

    tiling = cover.tiling(problem.groups, columns * shape.n // way.slice_width)
    with routed(recipe, problem.sizes, problem.results, tiling) as targets:
        epilogue = arguments.epilogue_hook(problem.epilogue, device)
        output = residual = None
        if way.result is not None:
            output = maps.image(problem.results[way.result].tensor, cover.box, pitches, way.slice_width)
        if way.residual is not None:
            residual = maps.image(problem.epilogue.operands[way.residual], cover.box, pitches, way.slice_width)
        job = TapJob(
            items=items,
            schedule=cover.schedule(problem.groups, columns, device.processors),
            source=maps.image(a, cover.box, [sweep.step for sweep in cover.sweeps], k, problem.tf32),
            filters=tuple(maps.filters(b, width, k, problem.tf32) for width in shape.widths),
            tap_strides=maps.tap_strides(b),
            depth=problem.depth,
            width=arguments.vector_length(problem.columns),
            epilogue=epilogue._replace(operands=_without(epilogue.operands, way.residual)),
            targets=_without(targets, way.result),
            output=output,
            residual=residual,
            staged=tl.constexpr(way.slices),
        )
        transposed = (False, maps.filter_axis(b) != arguments.CHANNELS)
        config = tiles.config(problem, shape, k, transposed, way.slice_width, device.shared_bytes - way.bytes, 56)
        recipe.steps.append(Launch(shape.name, tap_gemm, min(items, device.processors), (job, config), shape.options))


def _without(members: tuple, index: int | None) -> tuple:
    return tuple(None if i == index else member for i, member in enumerate(members))


def _work(problem: ConvProblem, shape: Shape, steps: float) -> cost.Work:
    size, depth = _depth_bytes(problem, shape), problem.depth * problem.dtype.itemsize
    rows = (shape.m + shape.n) * cdiv(size, 128)
    ragged = rows / cdiv(depth, size) if depth % size else 0
    step = cost.Step(size, rows, ragged, (1 + len(shape.widths)) * cdiv(size, 128), problem.dtype in dtypes.FP8)
    images = [tensor for tensor in (*problem.written, *problem.epilogue.operands) if any(tensor.strides[3:])]
    operations = sum(bool(node.args) for node in problem.epilogue.expression.nodes)
    sums = sum(bool(result.summed) for result in problem.results)
    return cost.Work(shape, steps, step, sum(tensor.dtype.itemsize for tensor in images), operations, sums)


def offer(problem: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    size, step = problem.dtype.itemsize, _depth_bytes(problem, shape)
    if problem.groups > 1 and problem.depth * size % step:
        return Refusal(shape.name, "a step would cross into the next group: its channels are no multiple of 32 bytes")
    if problem.dtype in dtypes.FP8 and shape.accumulators > _MAX_FP8_ACCUMULATORS:
        return Refusal(shape.name, "fp8 needs a second set of accumulators, which does not fit beside this tile")
    if shape.n > 32 and problem.columns <= shape.n // 2:
        return Refusal(shape.name, f"{problem.columns} channels would leave half of the tile empty")

    cover = boxes.cover(problem, shape.m, maps.MAX_BOX)
    columns, steps = cdiv(problem.columns, shape.n), cdiv(problem.depth * size, step)
    lanes = problem.groups * columns
    if cover.visits * steps * lanes >= 2**30 * device.processors:
        return Refusal(shape.name, "it counts a processor's steps in 32 bits")
    steady = _work(problem, shape, problem.taps / cover.phases * steps)
    actual = replace(steady, steps=cover.visits / cover.boxes * steps)
    seconds = cost.seconds(actual, cover.boxes * lanes, device.processors, problem.bytes, cover.phases > 1)
    rate = cost.seconds_per_tile(steady, device.processors) * lanes * cover.phases / shape.m
    return Offer(shape.name, functools.partial(_build, problem=problem, shape=shape), seconds, rate, shape.size_class)
