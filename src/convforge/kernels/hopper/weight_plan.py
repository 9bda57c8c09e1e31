"""Fit a backward-weight problem to `weight_gemm`."""

import functools

from ...problem.conv import ConvProblem
from ...problem.strided import VECTOR_BYTES
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments, boxes, splits
from ..common.staging import staged
from ..family import Offer, Recipe, Refusal, cdiv
from . import cost, maps, tiles
from .tiles import Shape
from .weight_gemm import WeightJob, weight_gemm

_PRODUCER_REGISTERS = 88  # it keeps the coordinates of every chunk


def _chunk(problem: ConvProblem) -> int:
    """Channels of x in one TMA load."""
    return 32 if cdiv(problem.depth, 32) % 2 and problem.depth < 256 else 64


def _pixels(shape: Shape) -> int:
    """In one step."""
    return 128 if shape.m + shape.n <= 192 else 64


def _counts(problem: ConvProblem, shape: Shape) -> tuple[int, int, int]:
    """Groups, row tiles and column tiles."""
    padded = cdiv(problem.depth, _chunk(problem)) * _chunk(problem)
    return problem.groups, cdiv(problem.sizes[1], shape.m), cdiv(padded * problem.taps, shape.n)


def _build(recipe: Recipe, problem: ConvProblem, shape: Shape, slices: int) -> None:
    device, chunk, k = recipe.device, _chunk(problem), _pixels(shape)
    problem = staged(recipe, problem, *maps.needs_staging(problem))
    cover = boxes.cover(problem, k, maps.MAX_BOX)
    groups, rows, columns = _counts(problem, shape)
    items = slices * groups * rows * columns
    with splits.sliced(recipe, problem, slices) as (epilogue, targets):
        job = WeightJob(
            items=items,
            counts=tuple(map(arguments.divisor, (slices, groups, rows, columns))),
            chunks=tuple(map(arguments.divisor, (cdiv(problem.depth, chunk), *problem.sizes[3:]))),
            axes=cover.axes(),
            split=splits.Split(cover.boxes, cdiv(cover.boxes, slices)),
            overhangs=int(cover.overhangs),
            dy=maps.image(problem.b.tensor, cover.box, [1] * len(cover.box), shape.m),
            x=maps.image(problem.a.tensor, cover.box, [sweep.step for sweep in cover.sweeps], chunk),
            filters=problem.sizes[1],
            channels=arguments.vector_length(problem.depth),
            epilogue=epilogue,
            targets=targets,
        )
        config = tiles.config(problem, shape, k, (True, True), chunk, device.shared_bytes, _PRODUCER_REGISTERS)
        programs = min(items, device.processors)
        recipe.steps.append(Launch(shape.name, weight_gemm, programs, (job, config), shape.options))


def offer(problem: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    size, filters, k = problem.dtype.itemsize, problem.sizes[1], _pixels(shape)
    if size != 2:
        return Refusal(shape.name, "backward weight needs both operands transposed, which wgmma does for 16 bits only")
    if problem.groups > 1 and (problem.depth * size % VECTOR_BYTES or filters * size % VECTOR_BYTES):
        return Refusal(shape.name, "TMA needs each group to start on 16 bytes")
    if shape.m > 64 and filters <= shape.m // 2:
        return Refusal(shape.name, f"{filters} channels would leave half of the tile empty")

    cover = boxes.cover(problem, k, maps.MAX_BOX)
    groups, rows, columns = _counts(problem, shape)
    count = groups * rows * columns
    if cover.boxes * count >= 2**30 * device.processors:
        return Refusal(shape.name, "it counts a processor's steps in 32 bits")
    chunks, own = shape.n // _chunk(problem), shape.m // 64
    ragged = own * (1 - filters / rows / shape.m) + chunks * (1 - problem.depth * problem.taps / columns / shape.n)
    step = cost.Step(k * size, (own + chunks) * k, ragged * k, own + chunks)

    def seconds(slices: int) -> float:
        work = cost.Work(shape, cdiv(cover.boxes, slices), step, 4)
        adding = cost.reduce_seconds(slices * splits.slice_bytes(problem)) if slices > 1 else 0
        return cost.seconds(work, count * slices, device.processors, problem.bytes) + adding

    slices = min(splits.choices(problem, cover.boxes, max(2 * device.processors // count, 8)), key=seconds)
    rate = cost.seconds_per_tile(cost.Work(shape, 1024, step, 0), device.processors) * count / (1024 * k)
    build = functools.partial(_build, problem=problem, shape=shape, slices=slices)
    return Offer(shape.name, build, seconds(slices), rate, shape.size_class)
