"""Fit a forward or backward-data problem to `tap_gemm`."""

import functools
import math
from dataclasses import replace

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments, boxes
from ..common.arguments import CHANNELS
from ..common.boxes import Halo
from ..common.filters import block_diagonal
from ..common.staging import detoured, into_scratch, staged
from ..common.sums import routed
from ..common.terms import terms
from ..family import Offer, Recipe, Refusal, next_power_of_2
from . import exits, maps, tiles
from .tap_gemm import TapJob, tap_gemm
from .tap_tiling import Feed, TapTiling
from .tiles import Shape

_MAX_FP8_ACCUMULATORS = 96
_MAX_RUN = 8
_SWIZZLE_ROWS = 8  # a matrix must start on a whole swizzle pattern
_PRODUCER_REGISTERS = 56
_MAX_PADDED_BYTES = 1 << 28  # that kernel counts in 32 bits
_WIDE_GROUP_BYTES = 256


def _halo(problem: ConvProblem, shape: Shape, device: Device) -> Halo | None:
    """The longest run of taps that leaves the ring enough stages. Among equals, the last axis stays innermost."""
    sweeps, found = boxes.sweeps(problem), []
    for axis, sweep in enumerate(sweeps):
        for run in range(2, _MAX_RUN + 1) if sweep.step == sweep.phases == 1 else ():
            halo = Halo(axis, run, max(next_power_of_2(2 * (run - 1) * sweep.dilation), 8), sweep.dilation)
            if sweep.taps % run == 0 and shape.m >= _SWIZZLE_ROWS * halo.box:
                final = into_scratch(Recipe(device), problem, exits.detours(problem, shape, halo))
                tiling = TapTiling(final, shape, device, halo)
                found += [halo] * (tiling.exit.bytes <= tiling.slot.spare_bytes(device.shared_bytes))
    return max(found, key=lambda halo: (halo.run, halo.axis == len(sweeps) - 2), default=None)


def _feeds(tiling: TapTiling) -> list[Feed]:
    """A filter that fills its tiles is never padded, so that layer has one kernel fewer to compile."""
    problem, filters = tiling.problem, tiling.problem.b.tensor
    uneven = filters.sizes[1] % 32 != 0 or filters.sizes[CHANNELS] % tiling.slot.k != 0
    if maps.needs_staging(problem)[1]:
        feeds = [Feed.COPIED]
    elif problem.dtype.itemsize == 4 and maps.filter_axis(filters) != CHANNELS:
        feeds = [Feed.COPIED] + [Feed.TRANSPOSED] * (tiling.halo is None)
    else:
        feeds = [Feed.DIRECT]
    return feeds + [Feed.PADDED] * (uneven and filters.bytes < _MAX_PADDED_BYTES and not tiling.streams_filter)


def _build(recipe: Recipe, tiling: TapTiling) -> None:
    problem, shape = tiling.problem, tiling.shape
    blocks = problem.blocks or ((problem.depth, problem.columns) if tiling.runs_on else None)
    if tiling.feed is Feed.PADDED:
        problem = replace(problem, b=block_diagonal(recipe, problem.b, 1, shape.n, tiling.slot.k))
    problem = staged(recipe, problem, maps.needs_staging(problem)[0], tiling.feed is Feed.COPIED)
    with detoured(recipe, problem, exits.detours(problem, shape, tiling.halo)) as problem:
        _launch(recipe, replace(tiling, problem=problem), blocks)


def _launch(recipe: Recipe, tiling: TapTiling, blocks: tuple[int, int] | None) -> None:
    """With `blocks`, a step multiplies other groups' channels by zeros."""
    problem, shape, device, halo = tiling.problem, tiling.shape, tiling.device, tiling.halo
    a, b, k, way, cover = problem.a.tensor, problem.b.tensor, tiling.slot.k, tiling.exit, tiling.cover
    items, pitches = cover.boxes * tiling.lanes, [sweep.phases for sweep in cover.sweeps]
    apart = not maps.side_by_side(a) or problem.depth * a.dtype.itemsize >= _WIDE_GROUP_BYTES
    mapped = functools.partial(
        maps.image, cover=cover, steps=pitches, channels=way.slice_width, clipped=exits.ends_inside_a_slice(problem)
    )
    slices = cover.tiling(problem.groups, tiling.columns * shape.n // way.slice_width)
    with routed(recipe, problem.sizes, problem.results, slices) as targets:
        epilogue = arguments.epilogue_hook(problem.epilogue, device)
        job = TapJob(
            items=items,
            schedule=cover.schedule(problem.groups, tiling.columns, device.processors, apart, tiling.streams_filter),
            source=maps.source(maps.unshared(a), cover, k, problem.tf32),
            pitch=problem.depth if a.strides[0] else 0,
            filters=tuple(maps.filters(b, width, k, problem.tf32) for width in shape.widths),
            transposed=tl.constexpr(maps.filter_axis(b) != CHANNELS),
            tap_strides=maps.tap_strides(b),
            depth=problem.depth,
            width=arguments.vector_length(problem.columns),
            epilogue=epilogue._replace(operands=_without(epilogue.operands, way.residuals)),
            targets=_without(targets, way.results),
            outputs=tuple(mapped(problem.results[i].tensor) for i in way.results),
            residuals=tuple(mapped(problem.epilogue.operands[i]) for i in way.residuals),
            outermost=tl.constexpr(cover.order[0]),
            shift=tl.constexpr(halo.dilation if halo else 0),
            run_step=maps.tap_strides(b)[halo.axis - 1] * (-1 if cover.sweeps[-1].reversed else 1) if halo else 0,
            exact=terms(problem, device, blocks) if blocks and a.dtype.is_floating_point else None,
            staged=tl.constexpr(way.slices),
            sets=tl.constexpr(way.sets),
        )
        registers = shape.spare_registers if tiling.feed is Feed.TRANSPOSED else _PRODUCER_REGISTERS
        config = tiles.config(problem, shape, tiling.slot, way.slice_width, device.shared_bytes - way.bytes, registers)
        recipe.steps.append(Launch(shape.name, tap_gemm, min(items, device.processors), (job, config), shape.options))


def _without(members: tuple, indices: tuple[int, ...]) -> tuple:
    return tuple(None if i in indices else member for i, member in enumerate(members))


def _size_class(problem: ConvProblem, shape: Shape) -> int:
    """Class 2 is for mid-sized images. A tile that would win it by rate, but not suit them, competes in class 1."""
    covers_all = shape.halo and problem.columns <= shape.n
    fits_badly = len(shape.widths) > 1 and problem.columns % shape.n != 0
    return min(shape.size_class, 1) if covers_all or fits_badly else shape.size_class


def _overflows(tiling: TapTiling) -> bool:
    """No box is smaller than a pixel, and that bound spares most problems the search for a cover."""
    problem, lanes = tiling.problem, tiling.lanes
    pixels = math.prod(problem.sizes[3:]) * problem.batch * tiling.phases
    if pixels * lanes * max(problem.taps * tiling.steps / tiling.device.processors, 1) < 2**30:
        return False
    cover = tiling.cover
    return cover.visits * tiling.steps * lanes >= 2**30 * tiling.device.processors or cover.boxes * lanes >= 2**30


def offer(problem: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    if problem.dtype in dtypes.FP8 and shape.accumulators > _MAX_FP8_ACCUMULATORS:
        return Refusal(shape.name, "fp8 needs a second set of accumulators, which does not fit beside this tile")
    if shape.n > 32 and problem.columns <= shape.n // 2:
        return Refusal(shape.name, f"{problem.columns} channels would leave half of the tile empty")
    tiling = TapTiling(problem, shape, device, _halo(problem, shape, device) if shape.halo else None)
    if shape.halo and tiling.halo is None:
        return Refusal(shape.name, "it needs a run of taps at stride 1 that fits shared memory")
    if _overflows(tiling):
        return Refusal(shape.name, "it counts its tiles, and a processor's steps, in 32 bits")
    fed = [tiling if feed is tiling.feed else replace(tiling, feed=feed) for feed in _feeds(tiling)]
    rate, bare_rate = min(each.rates() for each in fed)

    def best() -> TapTiling:
        return min(fed, key=lambda each: each.seconds)

    def build(recipe: Recipe) -> None:
        _build(recipe, best())

    return Offer(shape.name, build, lambda: best().seconds, rate, _size_class(problem, shape), max(rate - bare_rate, 0))
