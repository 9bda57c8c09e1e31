"""Fit a backward-weight problem to `weight_gemm`."""

import functools
import math
from dataclasses import replace

import triton.language as tl

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments
from ..common.access import Target
from ..common.staging import detoured, staged
from ..common.sums import routed
from ..family import Offer, PlanBuilder, Refusal, next_power_of_2
from . import maps, tiles
from .stream_k import Partition
from .tiles import TileConfig
from .weight_gemm import WeightJob, weight_gemm_chunks, weight_gemm_halo, weight_gemm_transposed
from .weight_result import PIECE_GAP, Filter, add_pieces
from .weight_tiling import WeightTiling

_SMALL_TILE = 128 * 64
_ADDED_AT_ONCE = 2048  # by one program of the second kernel; larger ones took up to 30 us longer
_LARGE_FILTER = 1 << 19  # elements; scattering fewer costs less than one more launch


def _result(tiling: WeightTiling, targets: tuple[Target, ...]) -> Filter:
    problem = tiling.problem
    return Filter(
        counts=tuple(map(arguments.divisor, tiling.counts)),
        chunks=tuple(map(arguments.divisor, (tiling.chunks, *problem.sizes[3:]))),
        last_chunk=tiling.chunks * problem.taps - 1,
        filters=problem.sizes[1],
        channels=arguments.vector_length(problem.depth),
        epilogue=arguments.epilogue_hook(problem.epilogue, tiling.device),
        targets=targets,
    )


def _partial_sums(tile: TileConfig, partition: Partition) -> int:
    return partition.pieces * (tile.m * tile.n + PIECE_GAP.value)


def _adding(tiling: WeightTiling, partition: Partition, *args: object) -> Launch:
    """The smaller the filter, the more pieces a tile has, and the more of them a program takes at once."""
    tile, chunk = tiling.tile, tiling.chunk
    likely = tiling.device.processors * _SMALL_TILE // math.prod(tiling.problem.sizes)
    depth = min(max(next_power_of_2(likely), 4), 64)
    block = max(_ADDED_AT_ONCE // depth, 64)
    counts = (partition.cut, tile.n // chunk, tile.m * chunk // block)
    args = (*args, partition.most, tuple(map(arguments.divisor, counts)), *map(tl.constexpr, (chunk, block, depth)))
    return Launch("reduce", add_pieces, math.prod(counts), args, {"num_warps": depth * block // 1024})


def _build(builder: PlanBuilder, tiling: WeightTiling) -> None:
    partition = tiling.partition
    tiling = replace(tiling, problem=staged(builder, tiling.problem, *maps.needs_staging(tiling.problem)))
    problem, device, tile, cover, halo = tiling.problem, builder.device, tiling.tile, tiling.cover, tiling.halo
    partial = maps.pointer(builder.scratch(problem.accumulator, (_partial_sums(tile, partition),), (0,)))
    large = math.prod(problem.sizes) >= _LARGE_FILTER
    with detoured(builder, problem, large) as final, routed(builder, final.sizes, final.results) as targets:
        result = _result(tiling, targets)
        job = WeightJob(
            result=result if partition.whole else result._replace(epilogue=None, targets=None),
            cuts=partition.argument(),
            partial=partial if partition.cut else None,
            axes=replace(cover, halo=halo and replace(halo, run=1)).axes(),  # chunks count single taps
            order=tuple(map(tl.constexpr, cover.order)),
            overhangs=int(cover.overhangs),
            dy=maps.image(problem.b.tensor, cover, [1] * len(cover.box), tile.m, problem.tf32),
            x=maps.source(problem.a.tensor, cover, tiling.chunk, problem.tf32),
        )
        stages = tiling.slot.stages(device.shared_bytes)
        config = tiles.config(problem, tile, tiling.slot, tiling.chunk, stages, tile.spare_registers)
        kernel = weight_gemm_halo if halo else weight_gemm_transposed if tiling.transposes else weight_gemm_chunks
        programs = min(partition.programs, device.processors) if partition.whole else partition.programs
        builder.steps.append(Launch(tile.name, kernel, programs, (job, config), tile.options))
        if partition.cut:
            builder.steps.append(_adding(tiling, partition, result, job.cuts, partial))


def _fault(tiling: WeightTiling) -> str | None:
    problem, tile, filters = tiling.problem, tiling.tile, tiling.problem.sizes[1]
    if problem.dtype.itemsize == 1:
        return "backward weight needs both operands transposed, which wgmma does not do for 8 bits"
    if tiling.halo and (tiling.halo.run == 1 or tiling.transposes):
        return "it needs 16 bits, and a run of neighbouring taps at stride 1"
    if tile.n == 32 and (problem.depth > 32 or problem.taps > 1):
        return "it is for at most 32 channels under one tap"
    if tile.m > 64 and filters <= tile.m // 2:
        return f"{filters} channels would leave half of the tile empty"
    most = 2**30 * tiling.device.processors / math.prod(tiling.counts)
    if problem.pixels >= most and tiling.cover.boxes >= most:
        return "it counts a processor's steps in 32 bits"
    return None


def offer(problem: ConvProblem, device: Device, tile: TileConfig) -> Offer | Refusal:
    tiling = WeightTiling(problem, tile, device)
    name = tiling.tile.name
    if fault := _fault(tiling):
        return Refusal(name, fault)
    if problem.slices and _partial_sums(tiling.tile, tiling.partition) >= 2**31:  # our own cuts fill about one wave
        return Refusal(name, "it counts the sums of its slices in 32 bits")
    build = functools.partial(_build, tiling=tiling)
    return Offer(
        name, build, lambda: tiling.seconds(tiling.partition), tiling.rate(), tile.size_class, counts_tiles=True
    )
