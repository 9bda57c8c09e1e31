"""Fit a backward-weight problem to `weight_gemm`."""

import functools
import math
from dataclasses import replace

import triton.language as tl

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.gluon import CAN_WIDEN
from ...runtime.steps import Launch
from ..common import arguments, boxes
from ..common.access import Target
from ..common.boxes import Halo
from ..common.staging import detoured, staged
from ..common.sums import routed
from ..family import Offer, Recipe, Refusal, cdiv, next_power_of_2
from . import cost, maps, tiles
from . import groups as merging
from .pieces import Cutting, cuttings, evenly
from .tiles import Shape
from .weight_gemm import PIECE_GAP, Filter, WeightJob, add_pieces, weight_gemm

# What a row of x adds, in ragged rows: if tiles read it at different shifts, if its own tile reads it again
# under another tap, and if its whole box lies in the padding.
_SHIFTED_ROW, _REPEATED_ROW, _OUTSIDE_ROW = 0.2, 0.3, 2.5
# Threads store their sums themselves, which costs as much as TMA moving so many bytes.
_PIECE_STORE, _FINAL_STORE = 4, 12
_TYPICAL_TILE, _MAX_DEPTH = 1 << 14, 64
_ADDED_AT_ONCE = 8192  # by one program of the second kernel
_MAX_HALO_COLUMNS = 320
_SLAB_ROWS = 16  # the depth of one wgmma
_LARGE_FILTER = 1 << 19  # elements; scattering fewer costs less than one more launch
_PRODUCER_REGISTERS = 88  # it keeps the coordinates of every chunk


def _chunk(problem: ConvProblem) -> int:
    """Channels of x in one TMA load."""
    return 32 if cdiv(problem.depth, 32) % 2 and problem.depth < 256 else 64


def _pixels(shape: Shape) -> int:
    """In one step."""
    return 128 if shape.halo or shape.m + shape.n <= 192 else 64


def _run(problem: ConvProblem) -> int:
    """Taps along the last axis that can share one copy of x."""
    axis, most = problem.window[-1], _MAX_HALO_COLUMNS // _chunk(problem)
    runs = range(1, most + 1) if axis.stride == axis.dilation == 1 else (1,)
    return max(run for run in runs if axis.filter % run == 0)


def _halo(problem: ConvProblem, shape: Shape) -> Halo | None:
    return Halo(len(problem.window), _run(problem), _pixels(shape) // _SLAB_ROWS, 1) if shape.halo else None


def _counts(problem: ConvProblem, shape: Shape) -> tuple[int, int, int]:
    """Groups, row tiles and column tiles."""
    padded = cdiv(problem.depth, _chunk(problem)) * _chunk(problem)
    return problem.groups, cdiv(problem.sizes[1], shape.m), cdiv(padded * problem.taps, shape.n)


def _merged(problem: ConvProblem, n: int) -> ConvProblem:
    """The products of `n` groups at once. Its epilogue and results stay those of the given groups."""
    count, filters, channels, *window = problem.sizes
    sizes = (count // n, filters * n, channels * n, *window)
    return replace(problem, a=merging.image(problem.a, n), b=merging.image(problem.b, n), sizes=sizes)


def _result(recipe: Recipe, given: ConvProblem, merged: int, shape: Shape, targets: tuple[Target, ...]) -> Filter:
    problem = _merged(given, merged)
    chunks = cdiv(problem.depth, _chunk(problem))
    return Filter(
        counts=tuple(map(arguments.divisor, _counts(problem, shape))),
        chunks=tuple(map(arguments.divisor, (chunks, *problem.sizes[3:]))),
        last_chunk=chunks * problem.taps - 1,
        filters=problem.sizes[1],
        channels=arguments.vector_length(problem.depth),
        blocks=tuple(map(arguments.divisor, given.sizes[1:3])) if merged > 1 else None,
        epilogue=arguments.epilogue_hook(given.epilogue, recipe.device),
        targets=targets,
    )


def _piece_size(shape: Shape) -> int:
    return shape.m * shape.n + PIECE_GAP.value


def _add_pieces(recipe: Recipe, problem: ConvProblem, shape: Shape, cutting: Cutting, *args: object) -> None:
    """The smaller the filter, the more pieces a tile has, and the more of them a program takes at once."""
    chunk, likely = _chunk(problem), recipe.device.processors * _TYPICAL_TILE // math.prod(problem.sizes)
    depth = min(max(next_power_of_2(likely), 4), _MAX_DEPTH)
    block = _ADDED_AT_ONCE // depth
    counts = (cutting.cut, shape.n // chunk, shape.m * chunk // block)
    args = (*args, cutting.most, tuple(map(arguments.divisor, counts)), *map(tl.constexpr, (chunk, block, depth)))
    recipe.steps.append(Launch("reduce", add_pieces, math.prod(counts), args, {"num_warps": _ADDED_AT_ONCE // 1024}))


def _build(recipe: Recipe, given: ConvProblem, merged: int, shape: Shape, cutting: Cutting) -> None:
    problem = _merged(given, merged)
    device, chunk, k = recipe.device, _chunk(problem), _pixels(shape)
    problem = staged(recipe, problem, *maps.needs_staging(problem))
    cover = boxes.cover(problem, k, maps.MAX_BOX, halo := _halo(problem, shape))
    partial = maps.pointer(recipe.scratch(problem.accumulator, (cutting.pieces * _piece_size(shape),), (0,)))
    large = math.prod(given.sizes) >= _LARGE_FILTER
    with detoured(recipe, given, large) as given, routed(recipe, given.sizes, given.results) as targets:
        result = _result(recipe, given, merged, shape, targets)
        job = WeightJob(
            result=result if cutting.whole else result._replace(epilogue=None, targets=None),
            cuts=cutting.argument(),
            partial=partial if cutting.cut else None,
            axes=replace(cover, halo=halo and replace(halo, run=1)).axes(),
            halo=halo and tl.constexpr(halo.axis),
            overhangs=int(cover.overhangs),
            dy=maps.image(problem.b.tensor, cover, [1] * len(cover.box), shape.m),
            x=maps.source(problem.a.tensor, cover, chunk),
        )
        config = tiles.config(problem, shape, k, chunk, device.shared_bytes, _PRODUCER_REGISTERS, halo)
        programs = min(cutting.programs, device.processors) if cutting.whole else cutting.programs
        recipe.steps.append(Launch(shape.name, weight_gemm, programs, (job, config), shape.options))
        if cutting.cut:
            _add_pieces(recipe, problem, shape, cutting, result, job.cuts, partial)


def _outside(cover: boxes.Cover) -> float:
    """The share of boxes that see only padding under the first tap, whose tile is then the slowest."""
    seen = (replace(s, taps=1).visits(box) / s.boxes(box) for s, box in zip(cover.sweeps, cover.box, strict=True))
    return 1 - math.prod(seen)


def _step(problem: ConvProblem, shape: Shape, outside: float) -> cost.Step:
    k, chunk, halo, filters = _pixels(shape), _chunk(problem), _halo(problem, shape), problem.sizes[1]
    dy, x, padded = (
        shape.m // 64,
        halo.slabs / halo.box if halo else shape.n // chunk,
        cdiv(problem.depth, chunk) * chunk,
    )
    empty = dy * (1 - filters / cdiv(filters, shape.m) / shape.m) + x * (1 - problem.depth / padded)
    again = 0 if halo or problem.taps == 1 else max(1 - padded / shape.n, 0)
    ragged = empty * (problem.groups == 1) + x * (
        _SHIFTED_ROW * (problem.taps > 1) + _REPEATED_ROW * again + _OUTSIDE_ROW * outside
    )
    return cost.Step(k * problem.dtype.itemsize, (dy + x) * k, ragged * k, dy + x)


def _seconds(problem: ConvProblem, device: Device, shape: Shape, step: cost.Step, cutting: Cutting) -> float:
    whole = cost.Work(shape, cutting.boxes, step, _FINAL_STORE)
    if not cutting.cut:
        return cost.seconds(whole, cutting.whole, device.processors, problem.bytes)
    waves, busy = cutting.whole // device.processors, min(cutting.programs, device.processors)
    stores = waves * _FINAL_STORE + _PIECE_STORE
    work = cost.Work(shape, waves * cutting.boxes + cutting.length, replace(step, apart=cutting.helpers > 0), stores)
    adding = cost.reduce_seconds(cutting.pieces * shape.m * shape.n * problem.accumulator.itemsize)
    return cost.seconds(work, busy, device.processors, problem.bytes) + adding


def offer(given: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    if (merged := merging.count(given, 64)) is None:
        return Refusal(shape.name, "TMA needs each group, or run of groups, to start on 16 bytes")
    problem = _merged(given, merged)
    if shape.halo:
        width = _run(problem) * _chunk(problem)
        shape = replace(shape, widths=tuple(bit for bit in (256, 128, 64, 32) if width & bit))
        if not CAN_WIDEN or _run(problem) == 1:
            return Refusal(shape.name, "it needs Triton 3.6, and a run of neighbouring taps at stride 1")
    size, filters, k = problem.dtype.itemsize, problem.sizes[1], _pixels(shape)
    if size != 2:
        return Refusal(shape.name, "backward weight needs both operands transposed, which wgmma does for 16 bits only")
    if shape.m > 64 and filters <= shape.m // 2:
        return Refusal(shape.name, f"{filters} channels would leave half of the tile empty")

    cover = boxes.cover(problem, k, maps.MAX_BOX, _halo(problem, shape))
    count = math.prod(_counts(problem, shape))
    if cover.boxes * count >= 2**30 * device.processors:
        return Refusal(shape.name, "it counts a processor's steps in 32 bits")
    step, actual = _step(problem, shape, 0), _step(problem, shape, _outside(cover))
    estimate = functools.partial(_seconds, problem, device, shape, actual)
    overhead = cost.steps_to_store(cost.Work(shape, 1, step, _PIECE_STORE))
    ways = cuttings(count, cover.boxes, device.processors, overhead)
    cutting = evenly(count, cover.boxes, given.slices) if given.slices else min(ways, key=estimate)
    if cutting.pieces * _piece_size(shape) >= 2**31:
        return Refusal(shape.name, "it counts the sums of its slices in 32 bits")
    rate = cost.seconds_per_tile(cost.Work(shape, 1024, step, 0), device.processors) * count / (1024 * k)
    build = functools.partial(_build, given=given, merged=merged, shape=shape, cutting=cutting)
    return Offer(shape.name, build, estimate(cutting), rate, shape.size_class)
