"""The portable family: plain Triton for any GPU, and for every valid problem."""

import functools
import math
from dataclasses import dataclass

import torch
import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...problem.strided import LINE_BYTES, VECTOR_BYTES
from ...runtime.device import Device
from ...runtime.steps import Launch
from .. import cost
from ..common import arguments, boxes, products, splits
from ..common.arguments import CHANNELS
from ..common.staging import staged, with_passes
from ..common.sums import routed
from ..common.terms import terms
from ..family import Offer, PlanBuilder, Refusal, cdiv, next_power_of_2
from .gemm import tap_gemm, weight_gemm

_TILE_CYCLES = 1980  # to start and to store one
_FEW_READS = 2
_PIPELINE_BYTES = 64 << 10
_WAVES = 3  # of programs, that backward weight may be cut into
_ALONE = 1.5  # times its share, that a program takes with none beside it to hide its waits


@dataclass(frozen=True)
class TileConfig:
    m: int
    n: int
    warps: int
    size_class: int

    @property
    def name(self) -> str:
        return f"portable_{self.m}x{self.n}"


TAP_TILES = (
    TileConfig(128, 128, 8, 0),
    TileConfig(256, 32, 4, 0),
    TileConfig(128, 64, 4, 1),
    TileConfig(128, 32, 4, 1),
    TileConfig(128, 16, 4, 1),
    TileConfig(32, 32, 4, 2),
)
WEIGHT_TILES = (
    TileConfig(128, 128, 8, 0),
    TileConfig(64, 64, 4, 1),
    TileConfig(32, 256, 4, 2),
    TileConfig(256, 32, 4, 2),
    TileConfig(32, 32, 4, 0),
    TileConfig(16, 32, 2, 0),
)


def _fills_vectors(problem: ConvProblem) -> bool:
    """Whether both factors' channels do. A thread keeps an address and masks for each of its loads."""
    other = problem.sizes[1] if problem.direction is Direction.BACKWARD_WEIGHT else problem.columns
    return math.gcd(problem.depth, other) * problem.dtype.itemsize % VECTOR_BYTES == 0


def _is_lean(problem: ConvProblem, device: Device) -> bool:
    """Whether `mma.sync` takes the factors as they are loaded, which leaves a warp registers for 64 by 64 sums.

    It then reads a third less of shared memory for each product than with 64 by 32.
    """
    plain = not (problem.a.prologue or problem.b.prologue)
    return device.has_mma_sync and problem.dtype in dtypes.HALF and plain and _fills_vectors(problem)


def _largest_tile(problem: ConvProblem, device: Device) -> int:
    """Elements of the largest whose main loop keeps to its registers."""
    if not products.on_fma_units(problem, device):
        return 128 * (64 if device.is_rdna else 128)
    if device.is_rdna or (problem.dtype == torch.float64 and device.backend == "cuda" and device.arch not in (80, 90)):
        return 32 * 32
    return 128 * (64 if device.has_tensor_cores else 32)


def _is_crowded(problem: ConvProblem, device: Device, tile: TileConfig) -> bool:
    """Whether steps of 64 would spill their addresses and masks, or leave room for only one program."""
    if tile.m + tile.n < 256:
        return False
    even = problem.depth % 64 == problem.columns % tile.n == 0 and problem.direction is not Direction.BACKWARD_WEIGHT
    return tile.m != tile.n or not even or len(problem.window) > 2 or device.shared_bytes < 128 << 10


def _step(problem: ConvProblem, device: Device, tile: TileConfig) -> int:
    """Length of the sum in one `tl.dot`."""
    long = problem.dtype == torch.int8 or (_is_lean(problem, device) and problem.depth > 16)
    least = 32 if long and device.has_tensor_cores else 16
    short = problem.dtype == torch.float32 or device.is_rdna
    short |= _is_lean(problem, device) and _is_crowded(problem, device, tile)
    short |= problem.direction is Direction.BACKWARD_WEIGHT and not _fills_vectors(problem)
    most = 16 if products.on_fma_units(problem, device) else 32 if short else 64
    if problem.direction is Direction.BACKWARD_WEIGHT:
        return most
    step = min(max(next_power_of_2(problem.depth), least), most)
    return step // 2 if step > least and cdiv(problem.depth, step // 2) % 2 else step


def _worth_staging(problem: ConvProblem, factor: Operand, reads: float, along: tuple[int, ...]) -> bool:
    """A pass of its own pays when the main kernel would redo a prologue or a scattered read many times.

    Backward weight is one long loop, which a scattered read would leave without a pipeline.
    """
    tensor = factor.tensor
    scattered = tensor.sizes[CHANNELS] >= 8 and not any(tensor.strides[axis] == 1 for axis in along)
    if factor.prologue is not None and products.needs_plain_operands(problem):
        return True
    if scattered and problem.direction is Direction.BACKWARD_WEIGHT:
        return True
    return reads > _FEW_READS and (factor.prologue is not None or scattered)


def _overlap(problem: ConvProblem) -> float:
    """How many taps read an element of `a`."""
    strides = 1 if problem.direction is Direction.BACKWARD_DATA else math.prod(axis.stride for axis in problem.window)
    return problem.taps / strides


def _gathers(problem: ConvProblem, tile: TileConfig) -> bool:
    """Whether the tap kernel reads a channels-first image as it lies, since few tiles and taps read each element."""
    reads = _overlap(problem) * cdiv(problem.columns, tile.n)
    scattered = not problem.a.tensor.contiguous_along(CHANNELS)
    return scattered and reads <= _FEW_READS and problem.direction is not Direction.BACKWARD_WEIGHT


def _fills_no_vector(problem: ConvProblem) -> bool:
    """Whether a pixel's channels are read an element at a time, even where they are neighbours."""
    tensor = problem.a.tensor
    unaligned = tensor.contiguous_along(CHANNELS) and tensor.vector_bytes(CHANNELS) < VECTOR_BYTES // 2
    return unaligned or problem.depth * tensor.dtype.itemsize < VECTOR_BYTES


def _launch(
    builder: PlanBuilder, problem: ConvProblem, tile: TileConfig, kernel: object, programs: int, args: tuple
) -> None:
    device, step = builder.device, _step(problem, builder.device, tile)
    if problem.direction is Direction.BACKWARD_WEIGHT:
        even = problem.sizes[1] % tile.m == 0
    else:
        even = problem.depth % step == problem.columns % tile.n == 0
    args = (*args, *map(tl.constexpr, (tile.m, tile.n, step, even)), *products.constants(problem, device))
    stage_bytes = (tile.m + tile.n) * step * max(problem.dtype.itemsize, 2)
    stages = products.stages(problem, device, stage_bytes)
    warps = tile.warps * (2 if device.is_rdna and problem.dtype == torch.float64 else 1)  # or it would spill
    if _is_lean(problem, device) and problem.a.tensor.contiguous_along(CHANNELS):
        # A third program gains more than a longer pipeline.
        warps, stages = min(warps, 4), products.stages(problem, device, stage_bytes, _PIPELINE_BYTES, 5)
    builder.steps.append(Launch(tile.name, kernel, programs, args, {"num_warps": warps, "num_stages": stages}))


def _build_taps(builder: PlanBuilder, problem: ConvProblem, tile: TileConfig) -> None:
    device, columns = builder.device, cdiv(problem.columns, tile.n)
    a = _worth_staging(problem, problem.a, _overlap(problem) * columns, (CHANNELS,))
    b = _worth_staging(problem, problem.b, problem.pixels / tile.m, (1, CHANNELS))
    problem = staged(builder, problem, a, b, pitched=problem.depth >= 8)
    cover = boxes.cover(problem, tile.m)
    with routed(builder, problem.sizes, problem.results, cover.tiling(problem.groups, columns)) as targets:
        args = (
            arguments.factor_hook(problem.a, device),
            arguments.factor_hook(problem.b, device, 1 if problem.b.tensor.strides[1] == 1 else CHANNELS),
            arguments.epilogue_hook(problem.epilogue, device),
            targets,
            cover.schedule(problem.groups, columns, device.processors * _resident(tile)),
            arguments.vector_length(problem.depth),
            arguments.vector_length(problem.columns),
            terms(problem, device, problem.blocks) if problem.blocks and problem.dtype.is_floating_point else None,
        )
        _launch(builder, problem, tile, tap_gemm, cover.boxes * problem.groups * columns, args)


def _weight_tiles(problem: ConvProblem, tile: TileConfig) -> tuple[int, int, int]:
    return problem.groups, cdiv(problem.sizes[1], tile.m), cdiv(problem.depth * problem.taps, tile.n)


def _resident(tile: TileConfig) -> int:
    """Programs on one processor."""
    return 2 if tile.m * tile.n >= 128 * 64 else 4


def _turns(programs: int, device: Device, tile: TileConfig) -> float:
    """How long the busiest processor takes, in programs that run beside others."""
    most, resident = cdiv(programs, device.processors), _resident(tile)
    missing = resident - most if most < resident else most % resident * (tile.m * tile.n >= 128 * 128)
    return most + (_ALONE - 1) * missing / (resident - 1)


def _cut(problem: ConvProblem, device: Device, tile: TileConfig) -> tuple[float, int]:
    """The time of backward weight, and the number of slices that makes it least."""
    step, tiles = _step(problem, device, tile), math.prod(_weight_tiles(problem, tile))
    count, per_box = boxes.cover(problem, step).boxes, step * _weight_term_seconds(problem, device, tile)
    per_slice = cost.shared_seconds(cost.Work(memory=2 * splits.slice_bytes(problem)), cost.STREAMING, device)

    def seconds(slices: int) -> float:
        main = _turns(tiles * slices, device, tile) * (cdiv(count, slices) * per_box + _tile_seconds(device))
        return main + (slices > 1) * (cost.PASS_SECONDS + slices * per_slice)

    most = cdiv(_WAVES * _resident(tile) * device.processors, tiles)
    return min((seconds(slices), slices) for slices in splits.choices(problem, count, most))


def _build_weight(builder: PlanBuilder, problem: ConvProblem, tile: TileConfig) -> None:
    device = builder.device
    groups, rows, columns = _weight_tiles(problem, tile)
    a = _worth_staging(problem, problem.a, problem.taps * rows, (CHANNELS,))
    problem = staged(builder, problem, a, _worth_staging(problem, problem.b, columns, (CHANNELS,)), problem.depth >= 8)
    cover = boxes.cover(problem, _step(problem, device, tile))
    tiles = groups * rows * columns
    slices = _cut(problem, device, tile)[1]
    with splits.sliced(builder, problem, slices) as (epilogue, targets):
        args = (
            arguments.factor_hook(problem.a, device),
            arguments.factor_hook(problem.b, device),
            epilogue,
            targets,
            cover.axes(),
            splits.Split(cover.boxes, cdiv(cover.boxes, slices)),
            tuple(map(arguments.divisor, (slices, groups, rows, columns))),
            arguments.vector_length(problem.sizes[1]),
            arguments.vector_length(problem.depth),
        )
        _launch(builder, problem, tile, weight_gemm, tiles * slices, args)


def _term_seconds(problem: ConvProblem, device: Device, tile: TileConfig, loaded: int, gathered: int) -> float:
    """For one term of a tile's sums, of whose factors so many elements are loaded in vectors, and so many singly."""
    tf32 = products.uses_tf32(problem, device)
    work = cost.Work(cache=loaded * problem.dtype.itemsize, gathered=gathered)
    if products.on_fma_units(problem, device):
        return cost.seconds(work._replace(fma=tile.m * tile.n), cost.PORTABLE, device)
    work = work._replace(tensor=tile.m * tile.n * (1 + tf32))
    return cost.seconds(work, cost.PORTABLE_TF32 if tf32 else cost.PORTABLE, device)


def _in_lines(problem: ConvProblem, device: Device, tile: TileConfig) -> int:
    """The elements that backward weight pays for at one pixel. A narrow group wastes the rest of a cache line."""
    line = LINE_BYTES // problem.dtype.itemsize
    if problem.groups == 1 or not _is_lean(problem, device):
        return tile.m + tile.n
    return max(tile.m, line) + tile.n * line // min(problem.depth, tile.n, line)


def _weight_term_seconds(problem: ConvProblem, device: Device, tile: TileConfig) -> float:
    return _term_seconds(problem, device, tile, _in_lines(problem, device, tile), _fills_no_vector(problem) * tile.n)


def _tile_seconds(device: Device) -> float:
    return cost.seconds(cost.Work(cycles=_TILE_CYCLES), cost.PORTABLE, device)


def _offer(problem: ConvProblem, device: Device, tile: TileConfig) -> Offer | Refusal:
    if tile.m * tile.n > _largest_tile(problem, device):
        return Refusal(tile.name, "in this type and on this GPU, a tile so large spills registers")
    if max(tile.m, tile.n) > 128 and not _is_lean(problem, device):
        return Refusal(
            tile.name, "a tile so long is for mma.sync on whole vectors of half precision, without a prologue"
        )
    if problem.direction is Direction.BACKWARD_WEIGHT:
        rate = math.prod(_weight_tiles(problem, tile)) * _weight_term_seconds(problem, device, tile) / device.processors
        build = functools.partial(_build_weight, problem=problem, tile=tile)
        return Offer(tile.name, build, lambda: _cut(problem, device, tile)[0], rate, tile.size_class)
    step, gathered = _step(problem, device, tile), (_gathers(problem, tile) or _fills_no_vector(problem)) * tile.m
    per_term = _term_seconds(problem, device, tile, tile.m + tile.n - gathered, gathered)
    per_tap = cdiv(problem.depth, step) * step * per_term
    per_tile = _tile_seconds(device)
    lanes = problem.groups * cdiv(problem.columns, tile.n)
    phases = math.prod(sweep.phases for sweep in boxes.sweeps(problem))
    rate = lanes * (problem.taps * per_tap + phases * per_tile) / tile.m / device.processors

    def seconds() -> float:
        cover = boxes.cover(problem, tile.m)
        return _turns(cover.boxes * lanes, device, tile) * (cover.visits / cover.boxes * per_tap + per_tile)

    build = functools.partial(_build_taps, problem=problem, tile=tile)
    return Offer(tile.name, build, seconds, rate, tile.size_class)


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    configs = WEIGHT_TILES if problem.direction is Direction.BACKWARD_WEIGHT else TAP_TILES
    a, b = (not factor.tensor.contiguous_along(CHANNELS) for factor in (problem.a, problem.b))
    return [
        reply
        for tile in configs
        for reply in with_passes([_offer(problem, device, tile)], problem, device, a and not _gathers(problem, tile), b)
    ]
