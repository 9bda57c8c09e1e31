"""The planar family, in plain Triton: pointwise layers on channels-first tensors, with no change of layout."""

import math

import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES
from ...runtime.device import Device
from ...runtime.steps import Launch
from .. import cost
from ..common import arguments, products, splits
from ..common.arguments import CHANNELS
from ..common.planes import PIXELS, flattened, is_pointwise
from ..common.sums import Tiling, routed
from ..family import Offer, PlanBuilder, Refusal, cdiv, next_power_of_2, ranked
from .kernels import planar_taps, planar_weight

_LEAST_VECTOR = 8  # bytes; planes that start on fewer are read an element at a time
_NARROW_LOADS = 0.65  # of the tensor cores' speed, with less than a whole vector
_LEAST_SLICE = 256  # pixels
_LONG_SUM = 512


def _launch(
    builder: PlanBuilder,
    problem: ConvProblem,
    name: str,
    tile: tuple[int, ...],
    kernel: object,
    programs: int,
    *args: object,
) -> None:
    device, (m, n, k) = builder.device, tile
    args = (
        *args,
        arguments.vector_length(problem.window[0].input),
        *map(tl.constexpr, tile),
        *products.constants(problem, device),
    )
    stages = products.stages(problem, device, (m + n) * k * max(problem.dtype.itemsize, 2))
    builder.steps.append(
        Launch(name, kernel, programs, args, {"num_warps": 8 if m * n > 8192 else 4, "num_stages": stages})
    )


def _build_taps(builder: PlanBuilder, problem: ConvProblem, name: str, tile: tuple[int, ...]) -> None:
    device, (groups, images, width, area) = builder.device, problem.sizes
    rows, pieces = cdiv(width, tile[0]), cdiv(area, tile[1])
    tiling = Tiling((CHANNELS,), (PIXELS,), (groups, images, rows, pieces))
    with routed(builder, problem.sizes, problem.results, tiling, PIXELS) as targets:
        args = (
            arguments.factor_hook(problem.a, device, PIXELS),
            arguments.factor_hook(problem.b, device, 1 if problem.b.tensor.strides[1] == 1 else CHANNELS),
            arguments.epilogue_hook(problem.epilogue, device, PIXELS),
            targets,
            tuple(map(arguments.divisor, (images, groups, pieces, rows))),
            *map(arguments.vector_length, (width, problem.depth)),
        )
        _launch(builder, problem, name, tile, planar_taps, images * groups * pieces * rows, *args)


def _weight_tiles(problem: ConvProblem, tile: tuple[int, ...]) -> tuple[int, int, int]:
    return problem.groups, cdiv(problem.sizes[1], tile[0]), cdiv(problem.depth, tile[1])


def _slices(problem: ConvProblem, tile: tuple[int, ...], device: Device) -> int:
    steps, tiles = cdiv(problem.window[0].input, tile[2]) * problem.batch, math.prod(_weight_tiles(problem, tile))
    return splits.choices(problem, steps, max(2 * device.processors // tiles, 1))[-1]


def _build_weight(builder: PlanBuilder, problem: ConvProblem, name: str, tile: tuple[int, ...]) -> None:
    device, (_, filters, channels, _) = builder.device, problem.sizes
    counts, steps = _weight_tiles(problem, tile), cdiv(problem.window[0].input, tile[2])
    total, slices = steps * problem.batch, _slices(problem, tile, device)
    with splits.sliced(builder, problem, slices) as (epilogue, targets):
        args = (
            arguments.factor_hook(problem.a, device, PIXELS),
            arguments.factor_hook(problem.b, device, PIXELS),
            epilogue,
            targets,
            splits.Split(total, cdiv(total, slices)),
            tuple(map(arguments.divisor, (slices, *counts))),
            arguments.divisor(steps),
            *map(arguments.vector_length, (filters, channels)),
        )
        _launch(builder, problem, name, tile, planar_weight, slices * math.prod(counts), *args)


def _side(length: int) -> int:
    return min(max(next_power_of_2(length), 32), 128)


def _tiles(problem: ConvProblem, device: Device, gathers: bool) -> list[tuple[int, ...]]:
    """The likely best first."""
    step = (64 if device.is_rdna else 128) // max(problem.dtype.itemsize, 2)
    if problem.direction is Direction.BACKWARD_WEIGHT:
        m, n = map(_side, problem.sizes[1:3])
        tiles = [(min(m, 64), min(n, 64), step), (m, n, step)]
        return list(dict.fromkeys(tiles[::-1] if min(problem.sizes[1:3]) > 128 or gathers else tiles))
    m, step = _side(problem.columns), min(step, _side(problem.depth))
    return list(dict.fromkeys([(m, 256 if m == 32 else 128, step), (min(m, 64), 128, step), (min(m, 64), 32, step)]))


def _is_small(problem: ConvProblem, tile: tuple[int, ...], device: Device) -> bool:
    if problem.direction is Direction.BACKWARD_WEIGHT:  # a slice would store more than it reads
        return math.prod(_weight_tiles(problem, tile)) * problem.pixels < _LEAST_SLICE * 2 * device.processors
    tiles = math.prod(problem.sizes[:2]) * cdiv(problem.columns, tile[0]) * cdiv(problem.sizes[PIXELS], tile[1])
    return tiles < device.processors / 2


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    if not is_pointwise(problem) or products.on_fma_units(problem, device):
        return [Refusal("planar", "it is for 1x1 filters at stride 1 without padding, on tensor cores")]
    flat = flattened(problem)
    images = () if flat is None else (flat.a.tensor, flat.b.tensor)[: 1 + weight]
    if flat is None or any(t.strides[PIXELS] != 1 for t in images):
        return [Refusal("planar", "it needs channels-first images without gaps in their planes")]
    others, size = problem.sizes[1 if weight else CHANNELS], problem.dtype.itemsize
    moved = problem.groups * (max(problem.depth, 16) + max(others, 16)) * size
    vector = min(tensor.vector_bytes(PIXELS) for tensor in images)
    if size == 4 and vector < _LEAST_VECTOR:
        return [Refusal("planar", f"for TF32 it needs planes that start on {_LEAST_VECTOR} bytes")]
    multiplied = problem.flops_per_pixel / (1 if size == 4 else 2 if vector == VECTOR_BYTES else 2 * _NARROW_LOADS)
    elements = problem.depth * cdiv(others, 128) + others * (cdiv(problem.depth, 128) if weight else 1)
    work = cost.Work(tensor=multiplied, memory=moved, gathered=problem.groups * elements * (vector < _LEAST_VECTOR))
    rate = cost.shared_seconds(work, (cost.PLANAR_TF32 if size == 4 else cost.PLANAR)[weight], device)
    tiles = _tiles(flat, device, vector < _LEAST_VECTOR)
    if _is_small(flat, tiles[0], device):
        tiles.sort(key=math.prod)
        if not weight and problem.depth >= _LONG_SUM and device.hopper:  # few programs, which wait for every step
            tiles.insert(0, (*tiles[0][:2], 2 * tiles[0][2]))
    named = {f"planar_{'x'.join(map(str, tile))}": tile for tile in tiles}
    start = cost.PLANAR_SECONDS[_slices(flat, tiles[0], device) > 1] if weight else 0
    return ranked(_build_weight if weight else _build_taps, flat, named, rate, start)
