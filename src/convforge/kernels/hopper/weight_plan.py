"""Fit a backward-weight problem to `weight_gemm`."""

import functools
import math
from dataclasses import replace

import triton.language as tl

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.gluon import CAN_WIDEN
from ...runtime.steps import Launch
from ..common import arguments
from ..common.access import Target
from ..common.staging import detoured, staged
from ..common.sums import routed
from ..family import Offer, Recipe, Refusal, next_power_of_2
from . import groups, maps, tiles
from .pieces import Cutting
from .tiles import Shape
from .weight_gemm import WeightJob, weight_gemm
from .weight_result import PIECE_GAP, Filter, add_pieces
from .weight_tiling import WeightTiling

_SMALL_TILE = 128 * 64
_ADDED_AT_ONCE = 2048  # by one program of the second kernel; larger ones took up to 30 us longer
_LARGE_FILTER = 1 << 19  # elements; scattering fewer costs less than one more launch
_PRODUCER_REGISTERS = 88  # it keeps the coordinates of every chunk


def _merged(problem: ConvProblem, n: int) -> ConvProblem:
    """The products of `n` groups at once. Its epilogue and results stay those of the given groups."""
    count, filters, channels, *window = problem.sizes
    sizes = (count // n, filters * n, channels * n, *window)
    return replace(problem, a=groups.image(problem.a, n), b=groups.image(problem.b, n), sizes=sizes)


def _result(given: ConvProblem, tiling: WeightTiling, targets: tuple[Target, ...]) -> Filter:
    problem = tiling.problem
    return Filter(
        counts=tuple(map(arguments.divisor, tiling.counts)),
        chunks=tuple(map(arguments.divisor, (tiling.chunks, *problem.sizes[3:]))),
        last_chunk=tiling.chunks * problem.taps - 1,
        filters=problem.sizes[1],
        channels=arguments.vector_length(problem.depth),
        blocks=tuple(map(arguments.divisor, given.sizes[1:3])) if problem.groups < given.groups else None,
        epilogue=arguments.epilogue_hook(given.epilogue, tiling.device),
        targets=targets,
    )


def _partial_sums(shape: Shape, cutting: Cutting) -> int:
    return cutting.pieces * (shape.m * shape.n + PIECE_GAP.value)


def _adding(tiling: WeightTiling, cutting: Cutting, *args: object) -> Launch:
    """The smaller the filter, the more pieces a tile has, and the more of them a program takes at once."""
    shape, chunk = tiling.shape, tiling.chunk
    likely = tiling.device.processors * _SMALL_TILE // math.prod(tiling.problem.sizes)
    depth = min(max(next_power_of_2(likely), 4), 64)
    block = max(_ADDED_AT_ONCE // depth, 64)
    counts = (cutting.cut, shape.n // chunk, shape.m * chunk // block)
    args = (*args, cutting.most, tuple(map(arguments.divisor, counts)), *map(tl.constexpr, (chunk, block, depth)))
    return Launch("reduce", add_pieces, math.prod(counts), args, {"num_warps": depth * block // 1024})


def _build(recipe: Recipe, given: ConvProblem, tiling: WeightTiling, cutting: Cutting) -> None:
    tiling = replace(tiling, problem=staged(recipe, tiling.problem, *maps.needs_staging(tiling.problem)))
    problem, device, shape, cover, halo = tiling.problem, recipe.device, tiling.shape, tiling.cover, tiling.halo
    partial = maps.pointer(recipe.scratch(problem.accumulator, (_partial_sums(shape, cutting),), (0,)))
    large = math.prod(given.sizes) >= _LARGE_FILTER
    with detoured(recipe, given, large) as given, routed(recipe, given.sizes, given.results) as targets:
        result = _result(given, tiling, targets)
        job = WeightJob(
            result=result if cutting.whole else result._replace(epilogue=None, targets=None),
            cuts=cutting.argument(),
            partial=partial if cutting.cut else None,
            axes=replace(cover, halo=halo and replace(halo, run=1)).axes(),  # chunks count single taps
            halo=halo and tl.constexpr(halo.axis),
            overhangs=int(cover.overhangs),
            dy=maps.image(problem.b.tensor, cover, [1] * len(cover.box), shape.m),
            x=maps.source(problem.a.tensor, cover, tiling.chunk),
        )
        config = tiles.config(
            problem, shape, tiling.pixels, tiling.chunk, device.shared_bytes, _PRODUCER_REGISTERS, halo
        )
        programs = min(cutting.programs, device.processors) if cutting.whole else cutting.programs
        recipe.steps.append(Launch(shape.name, weight_gemm, programs, (job, config), shape.options))
        if cutting.cut:
            recipe.steps.append(_adding(tiling, cutting, result, job.cuts, partial))


def _fault(tiling: WeightTiling) -> str | None:
    problem, shape, filters = tiling.problem, tiling.shape, tiling.problem.sizes[1]
    if problem.dtype.itemsize != 2:
        return "backward weight needs both operands transposed, which wgmma does for 16 bits only"
    if tiling.halo and (tiling.halo.run == 1 or not CAN_WIDEN):
        return "it needs Triton 3.6, and a run of neighbouring taps at stride 1"
    if shape.n == 32 and (problem.depth > 32 or problem.taps > 1):
        return "it is for at most 32 channels under one tap"
    if shape.m > 64 and filters <= shape.m // 2:
        return f"{filters} channels would leave half of the tile empty"
    if tiling.cover.boxes * math.prod(tiling.counts) >= 2**30 * tiling.device.processors:
        return "it counts a processor's steps in 32 bits"
    return None


def offer(given: ConvProblem, device: Device, shape: Shape) -> Offer | Refusal:
    if (merged := groups.count(given, 64)) is None:
        return Refusal(shape.name, "TMA needs each group, or run of groups, to start on 16 bytes")
    tiling = WeightTiling(_merged(given, merged), shape, device)
    name = tiling.shape.name
    if fault := _fault(tiling):
        return Refusal(name, fault)
    if _partial_sums(tiling.shape, cutting := tiling.cutting()) >= 2**31:
        return Refusal(name, "it counts the sums of its slices in 32 bits")
    build = functools.partial(_build, given=given, tiling=tiling, cutting=cutting)
    return Offer(name, build, tiling.seconds(cutting), tiling.rate(), shape.size_class)
