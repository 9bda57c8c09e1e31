"""Fit a problem to the thin kernels for Hopper."""

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import triton.language as tl

from ...problem import dtypes
from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...problem.strided import Strided
from ...runtime.compiler import gluon_fault
from ...runtime.device import REGISTERS, Device, register_limit
from ...runtime.steps import Integer, Launch, map_leaves
from ..common import arguments, boxes, splits
from ..common.access import Hook
from ..common.arguments import CHANNELS
from ..common.staging import staged, with_passes
from ..common.sums import routed
from ..common.taps import TapAxis
from ..family import Offer, PlanBuilder, Refusal, cdiv, next_power_of_2
from . import sides
from .gather import Fold, Line

_MAX_TERMS = 192  # three tiles of sums in backward weight
_MAX_DEPTH = 40  # of a channels-last image that TMA cannot read
_PAIR, _VECTOR = 2, 8  # elements of 16 bits
_THREADS = 128
_SPARE_REGISTERS = 48
_STAGES = 4  # a power of two
_RUN = 16  # pixels of a box along the last axis
_MAX_POSITION = 2**30


def _in_vectors(tensor: Strided, axis: int, vector: int) -> bool:
    aligned = tensor.vector_bytes(axis) >= vector * tensor.dtype.itemsize
    return aligned and tensor.strides[axis] == 1 and tensor.sizes[axis] % vector == 0


@dataclass(frozen=True)
class ThinTiling:
    problem: ConvProblem
    device: Device
    pixels: int
    width: int

    @property
    def name(self) -> str:
        return f"thin_{self.pixels}x{self.width}_wgmma"

    @property
    def is_weight(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHT

    @cached_property
    def cover(self) -> boxes.Cover:
        """One box serves every size, so that it can be compiled in."""
        sweeps = sides.sweeps_of(self.problem)
        inner = (self.pixels // _RUN, _RUN) if len(sweeps) > 2 else (self.pixels,)
        return boxes.Cover(sweeps, (*[1] * (len(sweeps) - len(inner)), *inner), visits=0)

    @property
    def lanes(self) -> tuple[int, int]:
        """The groups, and the tiles of channels in one."""
        return self.problem.groups, cdiv(sides.width_of(self.problem), self.width)

    @cached_property
    def wide_axis(self) -> int | None:
        """Along which the wide image moves in vectors. Only a channels-last result may fill none."""
        image, last = sides.wide_image(self.problem), len(self.problem.sizes) - 1
        if _in_vectors(image, CHANNELS, _VECTOR if self.is_weight else 1):
            return CHANNELS
        return last if _in_vectors(image, last, _VECTOR if self.is_weight else _PAIR) else None

    @cached_property
    def gathered(self) -> tuple[Strided, Fold]:
        """The thin image. Its last axis counts elements, if every line of them starts on a pair."""
        image = sides.thin_image(self.problem)
        fold, last = sides.fold_of(self.problem), self.cover.sweeps[-1]
        pitch = fold.depth if image.contiguous_along(CHANNELS) else 1
        sizes = (*image.sizes[:CHANNELS], fold.depth // pitch, *image.sizes[3:-1], image.sizes[-1] * pitch)
        merged = replace(image, sizes=sizes, strides=(*image.strides[:-1], 1), alignment=min(image.alignment, 4))
        lead, length = last.shift * pitch % _PAIR, last.taps * pitch
        unit = _VECTOR if length > 2 * _VECTOR else _PAIR  # whole vectors spare a thread an address for each term
        taps = (*fold.taps[:-1], cdiv(lead + length, unit) * unit)
        line, terms = Line(pitch, lead, length, math.gcd(taps[-1], _VECTOR)), sizes[CHANNELS] * math.prod(taps)
        in_pairs = _in_vectors(merged, len(sizes) - 1, _PAIR) and last.step * pitch % _PAIR == 0
        if in_pairs and image.strides[-1] == pitch and last.dilation == 1 and terms <= _MAX_TERMS:
            return merged, Fold(taps, fold.dilations, sizes[CHANNELS], terms, line)
        return image, fold

    @property
    def fold(self) -> Fold:
        return self.gathered[1]

    @property
    def resident(self) -> int:
        """Programs on a processor, by the registers that hold a thread's terms, sums and addresses."""
        fold, first = self.fold, self.wide_axis != CHANNELS
        loads = fold.terms if fold.line is None else fold.terms // _PAIR
        if self.is_weight:
            held = (
                cdiv(fold.terms, 64) * (self.pixels * loads // fold.terms + self.width) // 2 + first * self.width // 4
            )
        else:
            held = self.pixels * (cdiv(fold.terms, 16) * 8 + self.width) // _THREADS + first * self.width // 2
            held += 0 if fold.line and fold.line.unit == _VECTOR else loads * len(self.cover.sweeps) // 4
        ring_bytes = self.is_weight * _STAGES * self.pixels * self.width * 2 + 1024
        return max(min(REGISTERS // (_THREADS * (held + _SPARE_REGISTERS)), self.device.shared_bytes // ring_bytes), 2)

    @property
    def most_programs(self) -> int:
        """For each of the lanes."""
        return max(self.device.processors * self.resident // math.prod(self.lanes), 1)

    @property
    def elements(self) -> float:
        """Its work on a pixel, as `sides.rate_of` counts it."""
        terms, paired = self.fold.terms, self.fold.line is not None
        if self.is_weight:
            return cdiv(terms, 64) * (26 if paired else 38) + 0.9 * self.width
        return terms * (0.5 if paired else 1.5) + self.width / 2 + 48


def _thin(tiling: ThinTiling) -> tuple[Hook, tuple[TapAxis, ...]]:
    """The hook that reads it, and the axes. From their constants and multiples the compiler finds the vectors."""
    (image, fold), fixed = tiling.gathered, ("step", "log_box", "low_bit")
    *axes, last = (each._replace(**{f: tl.constexpr(getattr(each, f)) for f in fixed}) for each in tiling.cover.axes())
    if tiling.wide_axis != CHANNELS:
        last = last._replace(length=Integer(last.length, _VECTOR if tiling.is_weight else _PAIR))
    if line := fold.line:
        source, shift = (Integer(n, _PAIR) for n in (last.source * line.pitch, last.shift * line.pitch + line.lead))
        last = last._replace(source=source, step=last.step * line.pitch, shift=shift)
    return sides.gathered(Operand(image), tiling.device, line and len(image.sizes) - 1), (*axes, last)


def _launch(builder: PlanBuilder, tiling: ThinTiling, kernel: Any, parts: int, *args: Any) -> None:
    args = (*args, *map(tl.constexpr, (tiling.pixels, tiling.width, tiling.wide_axis == CHANNELS)))
    options = {"num_warps": _THREADS // 32, "maxnreg": register_limit(tiling.resident * _THREADS)}
    builder.steps.append(Launch(tiling.name, kernel, parts * math.prod(tiling.lanes), args, options))


def _copies(tiling: ThinTiling) -> tuple[bool, bool]:
    """For each factor."""
    problem = tiling.problem
    thin, other = (each.prologue is not None for each in sides.thin_first(problem, problem.a, problem.b))
    return sides.thin_first(problem, thin, other or tiling.wide_axis is None)


def _build_taps(builder: PlanBuilder, tiling: ThinTiling) -> None:
    from .wgmma import thin_taps

    problem, device, cover = tiling.problem, tiling.device, tiling.cover
    (thin, axes), parts = _thin(tiling), min(tiling.most_programs, cover.boxes)
    with routed(builder, problem.sizes, problem.results, cover.tiling(*tiling.lanes), tiling.wide_axis) as targets:
        args = (
            thin,
            arguments.factor_hook(problem.b, device, None),
            arguments.epilogue_hook(problem.epilogue, device, tiling.wide_axis),
            targets,
            axes,
            cover.boxes,
            tuple(map(arguments.divisor, (parts, *tiling.lanes))),
            arguments.vector_length(problem.columns),
            map_leaves(tl.constexpr, tiling.fold),
        )
        _launch(builder, tiling, thin_taps, parts, *args)


def _build_weight(builder: PlanBuilder, tiling: ThinTiling) -> None:
    from .wgmma import thin_weight

    problem, cover = tiling.problem, tiling.cover
    (thin, axes), slices = _thin(tiling), splits.choices(problem, cover.boxes, tiling.most_programs)[-1]
    wide = arguments.factor_hook(Operand(sides.wide_image(problem)), tiling.device, tiling.wide_axis)
    with sides.gradient(builder, problem, (thin, wide), axes, tiling.fold, cover.boxes, (slices, *tiling.lanes)) as job:
        _launch(builder, tiling, thin_weight, slices, job, tl.constexpr(_STAGES))


def _build(builder: PlanBuilder, tiling: ThinTiling) -> None:
    tiling = replace(tiling, problem=staged(builder, tiling.problem, *_copies(tiling), pitched=False))
    (_build_weight if tiling.is_weight else _build_taps)(builder, tiling)


def _is_thin(problem: ConvProblem) -> bool:
    fold, image = sides.fold_of(problem), sides.thin_image(problem)
    ragged = fold.depth % _VECTOR != 0 and problem.groups == 1 and image.contiguous_along(CHANNELS)
    return fold.terms <= _MAX_TERMS and fold.depth <= (_MAX_DEPTH if ragged else sides.MAX_DEPTH)


def _fault(tiling: ThinTiling) -> str | None:
    problem, cover, fold = tiling.problem, tiling.cover, sides.fold_of(tiling.problem)
    if problem.dtype not in dtypes.HALF or sides.width_of(problem) % _VECTOR:
        return "it is for half precision, and a wide side that fills its vectors"
    if tiling.wide_axis is None and not tiling.is_weight:
        return "it stores along the channels, or in pairs along the last axis"
    reach = max(((each.length + tiling.pixels) * each.step + each.source) * fold.depth for each in cover.sweeps)
    if max(reach, cover.boxes) >= _MAX_POSITION:
        return "it counts its boxes, and the elements along an axis, in 32 bits"
    return gluon_fault(tiling.device)


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    if not _is_thin(problem):
        return [Refusal("thin_wgmma", f"it is for a few summed channels that fill no vector, and {_MAX_TERMS} terms")]
    few = sides.fold_of(problem).terms <= 64
    width = min(max(next_power_of_2(sides.width_of(problem)), 32), 128 if few else 64)
    tiling = ThinTiling(problem, device, 128 if few and width <= 64 else 64, width)
    if fault := _fault(tiling):
        return [Refusal(tiling.name, fault)]
    rate = sides.rate_of(problem, device, width, tiling.elements)
    # A size class of its own lets an image that fills the boxes badly choose the plain kernel.
    build, seconds = functools.partial(_build, tiling=tiling), rate * tiling.cover.boxes * tiling.pixels
    offer = Offer(tiling.name, build, seconds, rate, size_class=1, counts_tiles=True)
    return with_passes([offer], problem, device, *_copies(tiling)) if tiling.is_weight else [offer]
