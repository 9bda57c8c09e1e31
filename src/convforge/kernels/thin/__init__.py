"""The thin family: layers with a few channels on the summed side, such as a network's first."""

import triton.language as tl

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...runtime.device import Device
from ...runtime.steps import Launch, map_leaves
from .. import cost
from ..common import arguments, boxes, products, splits
from ..common.arguments import CHANNELS
from ..common.staging import repeats_input, stage, staged
from ..common.sums import routed
from ..family import Offer, PlanBuilder, Refusal, cdiv, next_power_of_2, ranked
from . import wgmma_plan
from .kernels import thin_taps, thin_weight
from .sides import MAX_DEPTH, fold_of, gathered, gradient, rate_of, swapped, sweeps_of, thin_first, wide_image, width_of

_MAX_TERMS = 512
_MAX_ACCUMULATORS = 64 * 160  # in backward weight, where one program holds every term
_STEP = 32  # terms
_MAX_UNROLL = 6


def _launch(
    builder: PlanBuilder, problem: ConvProblem, name: str, kernel: object, programs: int, warps: int, *args: object
) -> None:
    # Triton would pipeline a gather of 32 bits, an element to a copy.
    stages = min(products.stages(problem, builder.device, 1), 2 if problem.dtype.itemsize < 4 else 1)
    args = (*args, *products.constants(problem, builder.device))
    builder.steps.append(Launch(name, kernel, programs, args, {"num_warps": warps, "num_stages": stages}))


def _build_taps(builder: PlanBuilder, problem: ConvProblem, name: str, tile: tuple[int, int]) -> None:
    pixels, width = tile
    device, fold, last = builder.device, fold_of(problem), len(problem.sizes) - 1
    problem = staged(builder, problem, problem.a.prologue is not None, False, pitched=False)
    filters = stage(builder, problem.b, (0, *range(3, last + 1), CHANNELS, 1), pitched=True)
    cover = boxes.row_cover(sweeps_of(problem), pixels)
    columns, steps = cdiv(problem.columns, width), cdiv(fold.terms, _STEP)
    with routed(builder, problem.sizes, problem.results, cover.tiling(problem.groups, columns)) as targets:
        args = (
            gathered(problem.a, device),
            arguments.factor_hook(filters, device, 1),
            arguments.epilogue_hook(problem.epilogue, device),
            targets,
            cover.schedule(problem.groups, columns, 1),
            arguments.vector_length(problem.columns),
            *map_leaves(tl.constexpr, (fold, pixels, width, _STEP, steps if steps <= _MAX_UNROLL else 1)),
        )
        _launch(builder, problem, name, thin_taps, cover.boxes * problem.groups * columns, pixels // 32, *args)


def _build_weight(builder: PlanBuilder, problem: ConvProblem, name: str, tile: tuple[int, int]) -> None:
    pixels, width = tile
    device, (thin, wide) = builder.device, thin_first(problem, problem.a, problem.b)
    copies = bool(thin.prologue), bool(wide.prologue) and products.needs_plain_operands(problem)
    problem = staged(builder, problem, *thin_first(problem, *copies), pitched=False)
    thin, wide = thin_first(problem, problem.a, problem.b)
    cover, rows = boxes.row_cover(sweeps_of(problem), pixels), cdiv(width_of(problem), width)
    most = max(device.processors * (4 if fold_of(problem).terms <= 64 else 2) // (problem.groups * rows), 1)
    slices = splits.choices(problem, cover.boxes, most)[-1]
    hooks, parts = (gathered(thin, device), arguments.factor_hook(wide, device)), (slices, problem.groups, rows)
    with gradient(builder, problem, hooks, cover.axes(), fold_of(problem), cover.boxes, parts) as job:
        constants = map(tl.constexpr, (width, _STEP, pixels))
        _launch(builder, problem, name, thin_weight, slices * problem.groups * rows, pixels // 32, job, *constants)


def _most_accumulators(device: Device) -> int:
    """That spill no register. mma.sync holds both operands in registers too, and Blackwell's code needs the most."""
    if device.hopper or device.warp_size > 32:
        return _MAX_ACCUMULATORS
    return _MAX_ACCUMULATORS // (4 if device.is_rdna or (device.backend == "cuda" and int(device.arch) >= 100) else 2)


def _plain_offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if (fold := fold_of(problem)).depth > MAX_DEPTH or fold.terms > _MAX_TERMS:
        return [Refusal("thin", f"it is for at most {MAX_DEPTH} summed channels, and {_MAX_TERMS} terms")]
    if not device.has_tensor_cores:
        return [Refusal("thin", "without tensor cores, its tiles spill registers")]
    terms, width = cdiv(fold.terms, _STEP) * _STEP, min(max(next_power_of_2(width_of(problem)), 16), 128)
    weight, wide_type = problem.direction is Direction.BACKWARD_WEIGHT, problem.dtype.itemsize > 2
    while width > 16 and ((weight and width * terms > _most_accumulators(device)) or (wide_type and width > 64)):
        width //= 2
    scattered = weight and not wide_image(problem).contiguous_along(CHANNELS)
    reads = cost.THIN_SCATTERED[width > 64] if scattered and not wide_type else 1
    rate = rate_of(problem, device, width, terms + width * reads)
    rate *= cost.THIN_WIDE_TYPE[terms > 2 * _STEP] if wide_type else 1
    if weight and terms > 2 * _STEP and width < 64:
        rate *= cost.THIN_SPILLS[scattered]
    if not weight and terms > _MAX_UNROLL * _STEP:
        rate *= cost.THIN_LOOPED
    # 64 pixels make two warps, whose registers hold a wide tile only if it takes one step.
    # In backward weight, mma.sync holds both operands in registers, and with many terms has no room for 128 pixels.
    crowded = weight and terms > 2 * _STEP and device.backend == "cuda" and not device.hopper
    order = (64, 128) if crowded or (width == 128 and terms == _STEP) else (128, 64)
    tiles = {f"thin_{pixels}x{width}": (pixels, width) for pixels in order}
    return ranked(_build_weight if weight else _build_taps, problem, tiles, rate)


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    backward = problem.direction is Direction.BACKWARD_DATA or swapped(problem)
    if backward and (any(axis.stride > 1 for axis in problem.window) or repeats_input(problem)):
        return [Refusal("thin", "it gathers dy only at stride 1, and with zeros as padding")]
    return _plain_offers(problem, device) + (wgmma_plan.offers(problem, device) if device.hopper else [])
