"""The planar family, in plain Triton: pointwise layers on channels-first tensors, with no change of layout."""

import math

import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.device import Device
from ...runtime.steps import Launch
from ..common import arguments, products, splits
from ..common.arguments import CHANNELS
from ..common.planes import PIXELS, flattened, is_pointwise
from ..common.sums import Tiling, routed
from ..family import Offer, Recipe, Refusal, cdiv, next_power_of_2, ranked
from .kernels import planar_taps, planar_weight

_LEAST_ALIGNMENT = 8  # bytes; narrower loads cost more than a repack
_FLOPS_PER_SECOND = 3.4e12  # on one processor
_BYTES_PER_SECOND = 2e10


def _launch(
    recipe: Recipe, problem: ConvProblem, name: str, tile: tuple[int, ...], kernel: object, programs: int, *args: object
) -> None:
    device, (m, n, k) = recipe.device, tile
    args = (
        *args,
        arguments.vector_length(problem.window[0].input),
        *map(tl.constexpr, tile),
        *products.constants(problem, device),
    )
    stages = products.stages(problem, device, (m + n) * k * max(problem.dtype.itemsize, 2))
    recipe.steps.append(
        Launch(name, kernel, programs, args, {"num_warps": 8 if m * n > 8192 else 4, "num_stages": stages})
    )


def _build_taps(recipe: Recipe, problem: ConvProblem, name: str, tile: tuple[int, ...]) -> None:
    device, (groups, images, width, area) = recipe.device, problem.sizes
    rows, pieces = cdiv(width, tile[0]), cdiv(area, tile[1])
    tiling = Tiling((CHANNELS,), (PIXELS,), (groups, images, rows, pieces))
    with routed(recipe, problem.sizes, problem.results, tiling, PIXELS) as targets:
        args = (
            arguments.factor_hook(problem.a, device, PIXELS),
            arguments.factor_hook(problem.b, device, 1 if problem.b.tensor.strides[1] == 1 else CHANNELS),
            arguments.epilogue_hook(problem.epilogue, device, PIXELS),
            targets,
            tuple(map(arguments.divisor, (images, groups, pieces, rows))),
            *map(arguments.vector_length, (width, problem.depth)),
        )
        _launch(recipe, problem, name, tile, planar_taps, images * groups * pieces * rows, *args)


def _build_weight(recipe: Recipe, problem: ConvProblem, name: str, tile: tuple[int, ...]) -> None:
    device, (groups, filters, channels, _) = recipe.device, problem.sizes
    counts, steps = (groups, cdiv(filters, tile[0]), cdiv(channels, tile[1])), cdiv(problem.window[0].input, tile[2])
    total = steps * problem.batch
    slices = splits.choices(problem, total, max(2 * device.processors // math.prod(counts), 1))[-1]
    with splits.sliced(recipe, problem, slices) as (epilogue, targets):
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
        _launch(recipe, problem, name, tile, planar_weight, slices * math.prod(counts), *args)


def _side(length: int) -> int:
    return min(max(next_power_of_2(length), 32), 128)


def _tiles(problem: ConvProblem) -> list[tuple[int, ...]]:
    """The likely best first."""
    step = 128 // max(problem.dtype.itemsize, 2)
    if problem.direction is Direction.BACKWARD_WEIGHT:
        m, n = map(_side, problem.sizes[1:3])
        tiles = [(min(m, 64), min(n, 64), step), (m, n, step)]
        return list(dict.fromkeys(tiles[::-1] if min(problem.sizes[1:3]) > 128 else tiles))
    m, step = _side(problem.columns), min(step, _side(problem.depth))
    return list(dict.fromkeys([(m, 256 if m == 32 else 128, step), (min(m, 64), 128, step)]))


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    if not is_pointwise(problem) or problem.dtype.itemsize > (4 if products.uses_tf32(problem, device) else 2):
        return [Refusal("planar", "it is for 1x1 filters at stride 1 without padding, on tensor cores")]
    flat = flattened(problem)
    images = () if flat is None else (flat.a.tensor, flat.b.tensor)[: 1 + weight]
    if flat is None or any(t.strides[PIXELS] != 1 or t.vector_bytes(PIXELS) < _LEAST_ALIGNMENT for t in images):
        return [Refusal("planar", f"it needs channels-first images whose planes start on {_LEAST_ALIGNMENT} bytes")]
    others = problem.sizes[1 if weight else CHANNELS]
    moved = problem.groups * (max(problem.depth, 16) + max(others, 16)) * problem.dtype.itemsize
    rate = max(problem.flops_per_pixel / _FLOPS_PER_SECOND, moved / _BYTES_PER_SECOND) / device.processors
    tiles = {f"planar_{'x'.join(map(str, tile))}": tile for tile in _tiles(flat)}
    return ranked(_build_weight if weight else _build_taps, flat, tiles, rate)
