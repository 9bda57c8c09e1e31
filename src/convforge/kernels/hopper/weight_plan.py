"""Fit a backward-weight problem to `weight_gemm`."""

import functools
import math
from dataclasses import replace

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments, boxes, splits
from ..common.staging import detoured, staged
from ..family import Offer, Recipe, Refusal, cdiv
from . import cost, maps, tiles
from . import groups as merging
from .tiles import Shape
from .weight_gemm import WeightJob, weight_gemm

_BORDER_SHARE = 0.12  # of the rows of x, in a typical padded image
# Threads store their sums themselves, which costs as much as TMA moving so many bytes; 16-bit ones fill half sectors.
_SLICE_STORE, _FINAL_STORE = 10, 20
_LARGE_FILTER = 1 << 19  # elements; scattering fewer costs less than one more launch
_PRODUCER_REGISTERS = 88  # it keeps the coordinates of every chunk


def _chunk(problem: ConvProblem) -> int:
    """Channels of x in one TMA load."""
    return 32 if cdiv(problem.depth, 32) % 2 and problem.depth < 256 else 64


def _producers(problem: ConvProblem, shape: Shape) -> int:
    """One warp cannot issue the copies of many narrow chunks as fast as they are multiplied."""
    return 2 if shape.consumers == 1 and _chunk(problem) == 32 else 1


def _pixels(shape: Shape) -> int:
    """In one step."""
    return 128 if shape.m + shape.n <= 192 else 64


def _counts(problem: ConvProblem, shape: Shape) -> tuple[int, int, int]:
    """Groups, row tiles and column tiles."""
    padded = cdiv(problem.depth, _chunk(problem)) * _chunk(problem)
    return problem.groups, cdiv(problem.sizes[1], shape.m), cdiv(padded * problem.taps, shape.n)


def _merged(problem: ConvProblem, n: int) -> ConvProblem:
    """The products of `n` groups at once. Its epilogue and results stay those of the given groups."""
    count, filters, channels, *window = problem.sizes
    sizes = (count // n, filters * n, channels * n, *window)
    return replace(problem, a=merging.image(problem.a, n), b=merging.image(problem.b, n), sizes=sizes)


def _build(recipe: Recipe, given: ConvProblem, merged: int, shape: Shape, slices: int) -> None:
    problem = _merged(given, merged)
    device, chunk, k = recipe.device, _chunk(problem), _pixels(shape)
    problem = staged(recipe, problem, *maps.needs_staging(problem))
    cover = boxes.cover(problem, k, maps.MAX_BOX)
    groups, rows, columns = _counts(problem, shape)
    items = slices * groups * rows * columns
    large = math.prod(given.sizes) >= _LARGE_FILTER
    with detoured(recipe, given, large) as given, splits.sliced(recipe, given, slices) as (epilogue, targets):
        job = WeightJob(
            items=items,
            counts=tuple(map(arguments.divisor, (slices, groups, rows, columns))),
            chunks=tuple(map(arguments.divisor, (cdiv(problem.depth, chunk), *problem.sizes[3:]))),
            axes=cover.axes(),
            split=splits.Split(cover.boxes, cdiv(cover.boxes, slices)),
            overhangs=int(cover.overhangs),
            dy=maps.image(problem.b.tensor, cover, [1] * len(cover.box), shape.m),
            x=maps.source(problem.a.tensor, cover, chunk),
            last_chunk=cdiv(problem.depth, chunk) * problem.taps - 1,
            filters=problem.sizes[1],
            channels=arguments.vector_length(problem.depth),
            blocks=tuple(map(arguments.divisor, given.sizes[1:3])) if merged > 1 else None,
            groups=given.groups,
            epilogue=epilogue,
            targets=targets,
        )
        config = tiles.config(
            problem,
            shape,
            k,
            (True, True),
            chunk,
            device.shared_bytes,
            _PRODUCER_REGISTERS,
            producers=_producers(problem, shape),
        )
        programs = min(items, device.processors)
        recipe.steps.append(Launch(shape.name, weight_gemm, programs, (job, config), shape.options))


def offer(given: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    if (merged := merging.count(given, 64)) is None:
        return Refusal(shape.name, "TMA needs each group, or run of groups, to start on 16 bytes")
    problem = _merged(given, merged)
    size, filters, k = problem.dtype.itemsize, problem.sizes[1], _pixels(shape)
    if size != 2:
        return Refusal(shape.name, "backward weight needs both operands transposed, which wgmma does for 16 bits only")
    if shape.m > 64 and filters <= shape.m // 2:
        return Refusal(shape.name, f"{filters} channels would leave half of the tile empty")

    cover = boxes.cover(problem, k, maps.MAX_BOX)
    groups, rows, columns = _counts(problem, shape)
    count = groups * rows * columns
    if cover.boxes * count >= 2**30 * device.processors:
        return Refusal(shape.name, "it counts a processor's steps in 32 bits")
    chunks, own = shape.n // _chunk(problem), shape.m // 64
    padded = cdiv(problem.depth, _chunk(problem)) * _chunk(problem)
    ragged = own * (1 - filters / rows / shape.m) + chunks * (1 - problem.depth / padded) if groups == 1 else 0
    ragged += chunks * _BORDER_SHARE * any(axis.left for axis in problem.window)
    step = cost.Step(k * size, (own + chunks) * k, ragged * k, (own + chunks) / _producers(problem, shape))

    def seconds(slices: int) -> float:
        work = cost.Work(shape, cdiv(cover.boxes, slices), step, _SLICE_STORE if slices > 1 else _FINAL_STORE)
        adding = cost.reduce_seconds(slices * splits.slice_bytes(given)) if slices > 1 else 0
        return cost.seconds(work, count * slices, device.processors, problem.bytes) + adding

    slices = min(splits.choices(given, cover.boxes, max(2 * device.processors // count, 8)), key=seconds)
    rate = cost.seconds_per_tile(cost.Work(shape, 1024, step, 0), device.processors) * count / (1024 * k)
    build = functools.partial(_build, given=given, merged=merged, shape=shape, slices=slices)
    return Offer(shape.name, build, seconds(slices), rate, shape.size_class)
