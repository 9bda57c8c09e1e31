"""The thin family, in plain Triton: layers with a few channels on the summed side, such as a network's first."""

import triton.language as tl

from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...runtime.device import Device
from ...runtime.steps import Launch, map_leaves
from .. import cost
from ..common import arguments, boxes, products, splits
from ..common.access import Hook
from ..common.arguments import CHANNELS
from ..common.staging import repeats_input, stage, staged
from ..common.sums import routed
from ..family import Offer, PlanBuilder, Refusal, cdiv, next_power_of_2, ranked
from .kernels import Fold, thin_taps, thin_weight

_MAX_DEPTH = 7
_MAX_TERMS = 512
_MAX_ACCUMULATORS = 64 * 160  # in backward weight, where one program holds every term
_STEP = 32  # terms
_MAX_UNROLL = 6
# Where groups lie side by side, no two pixels share a sector. That costs more than this, but it slows the portable
# kernel as well, whose estimate leaves it out.
_INTERLEAVED = 1.5
# Elements of 32 bits take twice the registers, and TF32 is rounded in them: with few terms, and with many.
_WIDE_TYPE = (2, 3)
# Backward weight with many terms and too few rows for wgmma runs out of registers: more so if it gathers both sides.
_SPILLS = (3, 6)


def _swapped(problem: ConvProblem) -> bool:
    """Whether dy is the thin operand of backward weight."""
    return problem.direction is Direction.BACKWARD_WEIGHT and problem.sizes[1] < problem.depth


def _fold(problem: ConvProblem) -> Fold:
    depth = problem.sizes[1] if _swapped(problem) else problem.depth
    taps, dilations = zip(*((axis.filter, axis.dilation) for axis in problem.window), strict=True)
    return Fold(taps, dilations, depth, depth * problem.taps)


def _width(problem: ConvProblem) -> int:
    """Channels on the wide side."""
    return problem.sizes[1 if problem.direction is Direction.BACKWARD_WEIGHT and not _swapped(problem) else CHANNELS]


def _cover(problem: ConvProblem, pixels: int) -> boxes.Cover:
    backward = problem.direction is Direction.BACKWARD_DATA or _swapped(problem)
    return boxes.row_cover(boxes.sweeps(problem, backward), pixels)


def _gathered(operand: Operand, device: Device) -> Hook:
    """The strides within a pixel, and to the next, are compiled in: a row of taps then shares one address."""
    hook = arguments.factor_hook(operand, device, None)
    view, *extras = hook.operands
    near = [axis for axis in (CHANNELS, len(view.strides) - 1) if operand.tensor.strides[axis] <= _MAX_DEPTH + 1]
    strides = tuple(tl.constexpr(s.value) if axis in near else s for axis, s in enumerate(view.strides))
    return hook._replace(operands=(view._replace(strides=strides), *extras))


def _launch(
    builder: PlanBuilder, problem: ConvProblem, name: str, kernel: object, programs: int, warps: int, *args: object
) -> None:
    # Triton would pipeline a gather of 32 bits, an element to a copy.
    stages = min(products.stages(problem, builder.device, 1), 2 if problem.dtype.itemsize < 4 else 1)
    args = (*args, *products.constants(problem, builder.device))
    builder.steps.append(Launch(name, kernel, programs, args, {"num_warps": warps, "num_stages": stages}))


def _build_taps(builder: PlanBuilder, problem: ConvProblem, name: str, tile: tuple[int, int]) -> None:
    pixels, width = tile
    device, fold, last = builder.device, _fold(problem), len(problem.sizes) - 1
    problem = staged(builder, problem, problem.a.prologue is not None, False, pitched=False)
    filters = stage(builder, problem.b, (0, *range(3, last + 1), CHANNELS, 1), pitched=True)
    cover, columns, steps = _cover(problem, pixels), cdiv(problem.columns, width), cdiv(fold.terms, _STEP)
    with routed(builder, problem.sizes, problem.results, cover.tiling(problem.groups, columns)) as targets:
        args = (
            _gathered(problem.a, device),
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
    device, swapped = builder.device, _swapped(problem)
    plain = products.needs_plain_operands(problem)
    a, b = (
        bool(f.prologue) and (plain or gathered) for f, gathered in ((problem.a, not swapped), (problem.b, swapped))
    )
    problem = staged(builder, problem, a, b, pitched=False)
    thin, wide = (problem.b, problem.a) if swapped else (problem.a, problem.b)
    cover, rows = _cover(problem, pixels), cdiv(_width(problem), width)
    most = max(device.processors * (4 if _fold(problem).terms <= 64 else 2) // (problem.groups * rows), 1)
    slices = splits.choices(problem, cover.boxes, most)[-1]
    with splits.sliced(builder, problem, slices) as (epilogue, targets):
        args = (
            _gathered(thin, device),
            arguments.factor_hook(wide, device),
            epilogue,
            targets,
            cover.axes(),
            splits.Split(cover.boxes, cdiv(cover.boxes, slices)),
            tuple(map(arguments.divisor, (slices, problem.groups, rows))),
            arguments.vector_length(_width(problem)),
            *map_leaves(tl.constexpr, (_fold(problem), width, _STEP, pixels, swapped)),
        )
        _launch(builder, problem, name, thin_weight, slices * problem.groups * rows, pixels // 32, *args)


def _most_accumulators(device: Device) -> int:
    """That spill no register. mma.sync holds both operands in registers too, and Blackwell's code needs the most."""
    if device.hopper or device.warp_size > 32:
        return _MAX_ACCUMULATORS
    return _MAX_ACCUMULATORS // (4 if device.is_rdna or (device.backend == "cuda" and int(device.arch) >= 100) else 2)


def _fault(problem: ConvProblem) -> str | None:
    fold, backward = _fold(problem), problem.direction is Direction.BACKWARD_DATA or _swapped(problem)
    if fold.depth > _MAX_DEPTH or fold.terms > _MAX_TERMS:
        return f"it is for at most {_MAX_DEPTH} summed channels, and {_MAX_TERMS} terms"
    if backward and (any(axis.stride > 1 for axis in problem.window) or repeats_input(problem)):
        return "it gathers dy only at stride 1, and with zeros as padding"
    return None


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if fault := _fault(problem):
        return [Refusal("thin", fault)]
    if not device.has_tensor_cores:
        return [Refusal("thin", "without tensor cores, its tiles spill registers")]
    terms, width = cdiv(_fold(problem).terms, _STEP) * _STEP, min(max(next_power_of_2(_width(problem)), 16), 128)
    weight, wide_type = problem.direction is Direction.BACKWARD_WEIGHT, problem.dtype.itemsize > 2
    while width > 16 and ((weight and width * terms > _most_accumulators(device)) or (wide_type and width > 64)):
        width //= 2
    work = cost.Work(gathered=problem.groups * cdiv(_width(problem), width) * (terms + width))
    rate = cost.shared_seconds(work, cost.THIN, device)
    if problem.groups > 1 and problem.a.tensor.strides[0] < problem.a.tensor.strides[-1]:
        rate *= _INTERLEAVED
    rate *= _WIDE_TYPE[terms > 2 * _STEP] if wide_type else 1
    if weight and terms > 2 * _STEP and width < 64:
        rate *= _SPILLS[not (problem.a if _swapped(problem) else problem.b).tensor.contiguous_along(CHANNELS)]
    # 64 pixels make two warps, whose registers hold a wide tile only if it takes one step.
    # In backward weight, mma.sync holds both operands in registers, and with many terms has no room for 128 pixels.
    crowded = weight and terms > 2 * _STEP and device.backend == "cuda" and not device.hopper
    order = (64, 128) if crowded or (width == 128 and terms == _STEP) else (128, 64)
    tiles = {f"thin_{pixels}x{width}": (pixels, width) for pixels in order}
    return ranked(_build_weight if weight else _build_taps, problem, tiles, rate)
