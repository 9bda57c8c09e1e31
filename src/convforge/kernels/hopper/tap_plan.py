"""Fit a forward or backward-data problem to `tap_gemm`."""

import functools
from dataclasses import replace

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.strided import SECTOR_BYTES
from ...runtime.device import Device
from ...runtime.gluon import CAN_WIDEN
from ...runtime.steps import Launch
from ..common import arguments, boxes
from ..common.boxes import Halo
from ..common.staging import detoured, into_scratch, staged
from ..common.sums import routed
from ..common.terms import terms
from ..family import Offer, Recipe, Refusal, cdiv, next_power_of_2
from . import cost, exits, groups, maps, tiles
from .tap_gemm import TapJob, tap_gemm
from .tiles import Shape

_MAX_FP8_ACCUMULATORS = 96
_MAX_RUN = 8
_RAGGED_IMAGE_SHARE = 0.5  # of the cost of a ragged row of the filter, which every processor reads at once
_SPLIT_SECTOR = 4  # ragged rows that cost as much as one of a filter whose rows share sectors
_UNSTAGED_BYTES = 28  # through TMA, that cost as much as an element which the threads move themselves
_SWIZZLE_ROWS = 8  # a matrix must start on a whole swizzle pattern


def _depth_bytes(problem: ConvProblem, shape: Shape) -> int:
    """Of one step: a 128-byte swizzle row, unless a shorter one wastes less of the channels."""
    depth = problem.depth * problem.dtype.itemsize
    tiny = shape.m * shape.n <= 64 * 64 and problem.dtype not in dtypes.FP8
    if tiny and depth % 256 == 0:  # so small a step would be all barrier
        return 256
    return 32 if depth <= 32 else 64 if cdiv(depth, 64) % 2 and depth < 512 else 128


def _exit(problem: ConvProblem, shape: Shape, halo: Halo | None, device: Device) -> exits.Exit:
    one_stage = tiles.stage_bytes(problem, shape, _depth_bytes(problem, shape) // problem.dtype.itemsize, halo)
    return exits.exit_for(problem, shape, one_stage, device.shared_bytes)


def _halo(problem: ConvProblem, shape: Shape, device: Device) -> Halo | None:
    """The longest run of taps that leaves the ring enough stages. Among equals, the last axis stays innermost."""
    sweeps, k, found = boxes.sweeps(problem), _depth_bytes(problem, shape) // problem.dtype.itemsize, []
    final = into_scratch(Recipe(device), problem, exits.detours(problem, shape))
    for axis, sweep in enumerate(sweeps):
        for run in range(2, _MAX_RUN + 1) if sweep.step == sweep.phases == 1 else ():
            halo = Halo(axis, run, max(next_power_of_2(2 * (run - 1) * sweep.dilation), 8), sweep.dilation)
            if sweep.taps % run == 0 and shape.m >= _SWIZZLE_ROWS * halo.box:
                spare = tiles.spare_bytes(device.shared_bytes, tiles.stage_bytes(problem, shape, k, halo))
                found += [halo] * (_exit(final, shape, halo, device).bytes <= spare)
    return max(found, key=lambda halo: (halo.run, halo.axis == len(sweeps) - 2), default=None)


def _mixes(problem: ConvProblem, merged: int, shape: Shape) -> bool:
    """Whether a step reads other groups' channels."""
    return merged > 1 or (
        problem.groups > 1 and problem.depth * problem.dtype.itemsize % _depth_bytes(problem, shape) != 0
    )


def _build(recipe: Recipe, given: ConvProblem, merged: int, shape: Shape, halo: Halo | None, padded: bool) -> None:
    problem = groups.taps(given, merged)
    k = _depth_bytes(problem, shape) // problem.dtype.itemsize
    if padded:
        problem = replace(problem, b=groups.block_diagonal(recipe, given.b, merged, shape.n, k))
    problem = staged(recipe, problem, *maps.needs_staging(problem))
    with detoured(recipe, problem, exits.detours(problem, shape)) as problem:
        _launch(recipe, problem, shape, halo, (given.depth, given.columns) if _mixes(problem, merged, shape) else None)


def _launch(
    recipe: Recipe, problem: ConvProblem, shape: Shape, halo: Halo | None, blocks: tuple[int, int] | None
) -> None:
    device, k = recipe.device, _depth_bytes(problem, shape) // problem.dtype.itemsize
    a, b = problem.a.tensor, problem.b.tensor
    way = _exit(problem, shape, halo, device)
    cover, clipped = boxes.cover(problem, shape.m, maps.MAX_BOX, halo), exits.ends_inside_a_slice(problem)
    columns = cdiv(problem.columns, shape.n)
    items = cover.boxes * problem.groups * columns
    pitches = [sweep.phases for sweep in cover.sweeps]

    tiling = cover.tiling(problem.groups, columns * shape.n // way.slice_width)
    with routed(recipe, problem.sizes, problem.results, tiling) as targets:
        epilogue = arguments.epilogue_hook(problem.epilogue, device)
        mapped = functools.partial(maps.image, cover=cover, steps=pitches, channels=way.slice_width, clipped=clipped)
        job = TapJob(
            items=items,
            schedule=cover.schedule(problem.groups, columns, device.processors),
            source=maps.source(a, cover, k, problem.tf32),
            filters=tuple(maps.filters(b, width, k, problem.tf32) for width in shape.widths),
            transposed=tl.constexpr(maps.filter_axis(b) != arguments.CHANNELS),
            tap_strides=maps.tap_strides(b),
            depth=problem.depth,
            width=arguments.vector_length(problem.columns),
            epilogue=epilogue._replace(operands=_without(epilogue.operands, way.residuals)),
            targets=_without(targets, way.results),
            outputs=tuple(mapped(problem.results[i].tensor) for i in way.results),
            residuals=tuple(mapped(problem.epilogue.operands[i]) for i in way.residuals),
            halo=halo and tl.constexpr(halo.axis),
            shift=tl.constexpr(halo.dilation if halo else 0),
            run_step=maps.tap_strides(b)[halo.axis - 1] * (-1 if cover.sweeps[-1].reversed else 1) if halo else 0,
            exact=terms(problem, device, blocks) if blocks and a.dtype.is_floating_point else None,
            staged=tl.constexpr(way.slices),
            sets=tl.constexpr(way.sets),
        )
        config = tiles.config(problem, shape, k, way.slice_width, device.shared_bytes - way.bytes, 56, halo)
        recipe.steps.append(Launch(shape.name, tap_gemm, min(items, device.processors), (job, config), shape.options))


def _without(members: tuple, indices: tuple[int, ...]) -> tuple:
    return tuple(None if i in indices else member for i, member in enumerate(members))


def _step(problem: ConvProblem, shape: Shape, halo: Halo | None, padded: bool) -> cost.Step:
    """A row is ragged if it passes the end of its tensor, which none of a `padded` filter does."""
    size, depth = _depth_bytes(problem, shape), problem.depth * problem.dtype.itemsize
    pieces, run = cdiv(size, 128), halo.run if halo else 1
    rows, filter_rows = tiles.stage_rows(shape, halo) * pieces, run * shape.n * pieces
    short = (depth % size != 0 and problem.groups == 1) / cdiv(depth, size)
    empty = max(1 - problem.b.tensor.sizes[1] / cdiv(problem.columns, shape.n) / shape.n, 0)
    pitch = problem.b.tensor.sizes[maps.filter_axis(problem.b.tensor) or arguments.CHANNELS] * problem.dtype.itemsize
    faulty = 0 if padded else _SPLIT_SECTOR if pitch % SECTOR_BYTES else max(short, empty)
    ragged = (rows - filter_rows) * short * _RAGGED_IMAGE_SHARE + filter_rows * faulty
    copies = (1 + run * len(shape.widths)) * pieces
    return cost.Step(size * run, rows, ragged, copies, run * (problem.dtype in dtypes.FP8))


def _work(
    problem: ConvProblem, shape: Shape, halo: Halo | None, steps: float, padded: bool, left_out: int
) -> cost.Work:
    step, run = _step(problem, shape, halo, padded), halo.run if halo else 1
    images = [tensor for tensor in (*problem.written, *problem.epilogue.operands) if any(tensor.strides[3:])]
    operations = sum(bool(node.args) for node in problem.epilogue.expression.nodes)
    sums = sum(bool(result.summed) + result.moments for result in problem.results)
    moved = sum(tensor.dtype.itemsize for tensor in images) + left_out * _UNSTAGED_BYTES
    return cost.Work(shape, steps / run, step, moved, operations, sums)


def _size_class(problem: ConvProblem, shape: Shape) -> int:
    """Class 2 is for mid-sized images. A tile that would win it by rate, but not suit them, competes in class 1."""
    covers_all = shape.halo and problem.columns <= shape.n
    fits_badly = len(shape.widths) > 1 and problem.columns % shape.n != 0
    return min(shape.size_class, 1) if covers_all or fits_badly else shape.size_class


def offer(given: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    if (merged := groups.count(given, 32)) is None:
        return Refusal(shape.name, "TMA needs each group, or run of groups, to start on 16 bytes")
    problem = groups.taps(given, merged)
    size, step = problem.dtype.itemsize, _depth_bytes(problem, shape)
    if problem.dtype in dtypes.FP8 and shape.accumulators > _MAX_FP8_ACCUMULATORS:
        return Refusal(shape.name, "fp8 needs a second set of accumulators, which does not fit beside this tile")
    if shape.n > 32 and problem.columns <= shape.n // 2:
        return Refusal(shape.name, f"{problem.columns} channels would leave half of the tile empty")
    if shape.halo and not CAN_WIDEN:
        return Refusal(shape.name, "only Triton 3.6 lets a matrix start at any slab of shared memory")
    halo = _halo(problem, shape, device) if shape.halo else None
    if shape.halo and halo is None:
        return Refusal(shape.name, "it needs a run of taps at stride 1 that fits shared memory")

    cover = boxes.cover(problem, shape.m, maps.MAX_BOX, halo)
    columns, steps = cdiv(problem.columns, shape.n), cdiv(problem.depth * size, step)
    lanes, left_out = problem.groups * columns, _exit(problem, shape, halo, device).left_out
    if cover.visits * steps * lanes >= 2**30 * device.processors:
        return Refusal(shape.name, "it counts a processor's steps in 32 bits")

    def seconds(padded: bool) -> float:
        work = _work(problem, shape, halo, cover.visits / cover.boxes * steps, padded, left_out)
        main = cost.seconds(work, cover.boxes * lanes, device.processors, given.bytes, cover.phases > 1)
        return main + (padded or maps.needs_staging(problem)[1]) * cost.REPACK_SECONDS

    # A filter that fills its tiles is never padded, so that layer has one kernel fewer to compile.
    uneven = problem.b.tensor.sizes[1] % 32 != 0 or problem.depth * size % step != 0
    padded = _mixes(problem, merged, shape) or (uneven and seconds(True) < seconds(False))
    steady = _work(problem, shape, halo, problem.taps / cover.phases * steps, uneven or padded, left_out)
    bare = replace(steady, moved_bytes=problem.written[0].dtype.itemsize, operations=0, sums=0)
    rate, bare_rate = (
        cost.seconds_per_tile(work, device.processors) * lanes * cover.phases / shape.m for work in (steady, bare)
    )
    build = functools.partial(_build, given=given, merged=merged, shape=shape, halo=halo, padded=padded)
    return Offer(shape.name, build, seconds(padded), rate, _size_class(problem, shape), max(rate - bare_rate, 0))
