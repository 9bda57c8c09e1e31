"""Fit a forward or backward-data problem to `tap_gemm`."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.strided import Strided
from ...runtime.device import Device
from ...runtime.steps import Launch, TensorMap
from ..common import arguments, boxes
from ..common.access import Hook
from ..common.arguments import CHANNELS
from ..common.filters import block_diagonal
from ..common.staging import detoured, staged
from ..common.sums import routed
from ..common.terms import terms
from ..family import Offer, PlanBuilder, Refusal
from . import halos, maps, stores, tiles
from .tap_gemm import tap_gemm
from .tap_job import TapJob
from .tap_tiling import Feed, TapTiling, layer_key
from .tiles import TileConfig

_MAX_FP8_ACCUMULATORS = 96
_PRODUCER_REGISTERS = 56
_MAX_PADDED_BYTES = 1 << 28  # that kernel counts in 32 bits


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


def _build(builder: PlanBuilder, tiling: TapTiling) -> None:
    problem, tile = tiling.problem, tiling.tile
    blocks = problem.blocks or ((problem.depth, problem.columns) if tiling.runs_on else None)
    if tiling.feed is Feed.PADDED:
        problem = replace(problem, b=block_diagonal(builder, problem.b, 1, tile.n, tiling.slot.k))
    problem = staged(builder, problem, maps.needs_staging(problem)[0] and not tile.prologue, tiling.feed is Feed.COPIED)
    with detoured(builder, problem, stores.detours(problem, tile, tiling.halo)) as problem:
        _launch(builder, replace(tiling, problem=problem), blocks)


def _launch(builder: PlanBuilder, tiling: TapTiling, blocks: tuple[int, int] | None) -> None:
    """With `blocks`, a step multiplies other groups' channels by zeros."""
    problem, tile, device, halo = tiling.problem, tiling.tile, tiling.device, tiling.halo
    a, b, k, store, cover = problem.a.tensor, problem.b.tensor, tiling.slot.k, tiling.store, tiling.cover
    items, pitches = cover.boxes * tiling.lanes, [sweep.phases for sweep in cover.sweeps]
    apart, programs = tiling.groups_lie_apart, tiling.keepers or min(items, device.processors)
    planar = maps.reads_plane(problem)
    assert not planar or cover.box == (1, tile.m)
    loaded, stored = (cover.cut(tile.m // copies) for copies in (tiling.loads, tiling.copies // tiling.loads))
    mapped = functools.partial(
        maps.image, cover=stored, steps=pitches, channels=store.slice_width, clipped=stores.ends_inside_a_slice(problem)
    )
    sign = -1 if cover.sweeps[-1].reversed else 1
    seam, sources = problem.a.seam or CHANNELS, problem.a.tensors if problem.a.sources else (a,)

    def source(tensor: Strided) -> TensorMap:
        return maps.source(maps.unshared(tensor), loaded, k, problem.tf32)

    slices = cover.tiling(problem.groups, tiling.columns * tile.n // store.slice_width)
    with routed(builder, problem.sizes, problem.results, slices) as targets:
        epilogue = arguments.epilogue_hook(problem.epilogue, device)
        job = TapJob(
            items=items,
            schedule=cover.schedule(problem.groups, tiling.columns, device.processors, apart, tiling.streams_filter),
            sources=(maps.plane(a, tile.m, k),) if planar else tuple(map(source, sources)),
            lengths=tuple(each.sizes[seam] for each in sources[:-1]),
            seam=tl.constexpr(len(cover.order) if seam == CHANNELS else cover.order.index(seam - CHANNELS)),
            planar=tl.constexpr(planar),
            prologue=_prologue(problem, device) if tile.prologue else None,
            pitch=problem.depth if a.strides[0] else 0,
            filters=tuple(maps.filters(b, width, k, problem.tf32) for width in tile.widths),
            transposed=tl.constexpr(maps.filter_axis(b) != CHANNELS),
            kept=tiling.period and int(tiling.keepers > 0),
            tap_strides=maps.tap_strides(b),
            depth=arguments.vector_length(problem.depth) if tile.prologue else problem.depth,
            width=arguments.vector_length(problem.columns),
            epilogue=epilogue._replace(operands=_without(epilogue.operands, store.residuals)),
            targets=_without(targets, store.results),
            outputs=tuple(mapped(problem.results[i].tensor) for i in store.results),
            in_lines=tl.constexpr(store.in_lines),
            residuals=tuple(mapped(problem.epilogue.operands[i]) for i in store.residuals),
            order=tuple(map(tl.constexpr, cover.order)),
            shift=tl.constexpr(halo.dilation if halo else 0),
            run=tl.constexpr(tiling.run),
            run_steps=tuple(maps.tap_strides(b)[each.axis - 1] * sign for each in boxes.nested(halo)) or (0,),
            exact=terms(problem, device, blocks) if blocks and a.dtype.is_floating_point else None,
            staged=tl.constexpr(store.slices),
            sets=tl.constexpr(store.sets),
        )
        registers = tile.spare_registers if tiling.feed is Feed.TRANSPOSED or tile.prologue else _PRODUCER_REGISTERS
        config = tiles.config(problem, tile, tiling.slot, store.slice_width, tiling.stages, registers)
        builder.steps.append(Launch(tile.name, tap_gemm, programs, (job, config), tile.options))


def _without(members: tuple, indices: tuple[int, ...]) -> tuple:
    return tuple(None if i in indices else member for i, member in enumerate(members))


def _prologue(problem: ConvProblem, device: Device) -> Hook:
    hook = arguments.factor_hook(problem.a, device)
    return hook._replace(operands=_without(hook.operands, (0,)))


def _size_class(problem: ConvProblem, tile: TileConfig) -> int:
    """Class 2 is for mid-sized images. A tile that would win it by rate, but not suit them, competes in class 1."""
    covers_all = tile.halo and problem.columns <= tile.n
    fits_badly = len(tile.widths) > 1 and problem.columns % tile.n != 0
    return 1 if covers_all or (tile.size_class == 2 and fits_badly) else tile.size_class


@dataclass(frozen=True)
class _Layer:
    """A problem that stands for every size of its layer, so that a new size repeats none of the rates."""

    key: Hashable
    problem: ConvProblem = field(compare=False)


class _Fit(NamedTuple):
    tilings: Sequence[TapTiling]  # one for each feed
    rate: float
    size_class: int
    fusion_rate: float
    scatters: bool


def _fit(problem: ConvProblem, device: Device, tile: TileConfig) -> _Fit | Refusal:
    if problem.dtype in dtypes.FP8 and tile.accumulators > _MAX_FP8_ACCUMULATORS:
        return Refusal(tile.name, "fp8 needs a second set of accumulators, which does not fit beside this tile")
    if tile.stacked and (problem.dtype.itemsize == 1 or problem.columns > tile.n):
        return Refusal(tile.name, f"it is for at most {tile.n} result channels, and operands of 16 bits or more")
    if tile.n > 32 and problem.columns <= tile.n // 2:
        return Refusal(tile.name, f"{problem.columns} channels would leave half of the tile empty")
    tiling = TapTiling(problem, tile, device, halos.longest(problem, tile, device) if tile.halo else None)
    if tile.halo and tiling.halo is None:
        along = " along each of two axes" * tile.stacked
        return Refusal(tile.name, f"it needs a run of taps at stride 1{along} that fits shared memory")
    if tiling.one_image and not boxes.fits_one_image(problem, tile.m, tiling.limits):
        return Refusal(tile.name, "the prologue differs between images, and this box would span several")
    fed = [tiling if feed is tiling.feed else replace(tiling, feed=feed) for feed in _feeds(tiling)]
    rate, bare_rate = min(each.rates() for each in fed)
    # Memory binds a layer whose windows do not overlap. These rates leave that out, and the other families' do not.
    scatters = not tiling.store.in_lines or all(axis.filter <= axis.stride for axis in problem.window)
    return _Fit(fed, rate, _size_class(problem, tile), max(rate - bare_rate, 0), scatters)


@functools.lru_cache(maxsize=2048)
def _fits(layer: _Layer, device: Device, prologue: bool) -> list[_Fit | Refusal]:
    return [_fit(layer.problem, device, tile) for tile in (tiles.PROLOGUE_TILES if prologue else tiles.TAP_TILES)]


def _overflows(tiling: TapTiling) -> bool:
    cover, lanes = tiling.cover, tiling.lanes
    return cover.visits * tiling.steps * lanes >= 2**30 * tiling.device.processors or cover.boxes * lanes >= 2**30


@dataclass
class _Sized:
    """A fit, at one size of its layer."""

    problem: ConvProblem
    fit: _Fit

    @functools.cached_property
    def best(self) -> tuple[float, TapTiling]:
        return min(((each.seconds(self.problem), each) for each in self.fit.tilings), key=lambda pair: pair[0])

    def seconds(self) -> float:
        return self.best[0]

    def build(self, builder: PlanBuilder) -> None:
        _build(builder, replace(self.best[1], problem=self.problem))


def _offer(problem: ConvProblem, fit: _Fit) -> Offer | Refusal:
    first, pixels = fit.tilings[0], math.prod(problem.sizes[3:]) * problem.batch
    # No box is smaller than a pixel, and that bound spares most problems the search for a cover.
    bound = pixels * first.phases * first.lanes * max(problem.taps * first.steps / first.device.processors, 1)
    if bound >= 2**30 and _overflows(replace(first, problem=problem)):
        return Refusal(first.tile.name, "it counts its tiles, and a processor's steps, in 32 bits")
    if problem.a.seam == CHANNELS:
        depths = [each.sizes[CHANNELS] for each in problem.a.tensors[:-1]]
        if any(depth % each.slot.k for depth in depths for each in fit.tilings):
            return Refusal(first.tile.name, "a step would take channels of two sources")

    if first.tile.stacked and len(problem.window) == 2 and boxes.sums_each_image(problem):
        return Refusal(first.tile.name, "its box spans several images, whose sums must stay apart")

    sized = _Sized(problem, fit)
    return Offer(
        first.tile.name,
        sized.build,
        sized.seconds,
        fit.rate,
        fit.size_class,
        fit.fusion_rate,
        by_size=first.tile.stacked,
        counts_tiles=True,
        scatters=fit.scatters,
    )


def offers(problem: ConvProblem, device: Device, prologue: bool = False) -> list[Offer | Refusal]:
    """With `prologue`, those that apply the image's in the kernel."""
    fits = _fits(_Layer(layer_key(problem), problem), device, prologue)
    return [fit if isinstance(fit, Refusal) else _offer(problem, fit) for fit in fits]
