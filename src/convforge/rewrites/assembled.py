"""An image that is made from sources. One pass for each can copy it together, for any family.

Nearest upsampling needs no copy. Taps that meet the same pixel are added first, which leaves a transposed convolution
with fewer products: 4 in place of 9 for a 3x3 filter on a doubled image.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import triton
import triton.language as tl

from ..kernels.common import arguments
from ..kernels.common.access import Hook, Target, await_inputs, read_factor, store, unravel
from ..kernels.common.arguments import CHANNELS, channels_last, image_order
from ..kernels.common.emit import TRITON_TYPES
from ..kernels.common.staging import copy_into
from ..kernels.cost import PASS_SECONDS, STREAMING, Work, shared_seconds
from ..kernels.family import PlanBuilder, Refusal, cdiv
from ..problem import dtypes
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided
from ..problem.window import Axis
from ..runtime.device import Device
from ..runtime.steps import Launch
from .rewrite import Rewrite, pass_seconds

_LANES = 256


def _with_repeats(tensor: Strided, repeats: Sequence[int], is_source: bool) -> Strided:
    """With an axis for each pixel's copies after each of its own."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride, times in zip(tensor.sizes, tensor.strides, repeats, strict=True):
        sizes += (size, times) if is_source else (size // times, times)
        strides += (stride, 0) if is_source else (stride * times, stride)
    return replace(tensor, sizes=tuple(sizes), strides=tuple(strides))


@contextmanager
def _copied(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    a, size = problem.a, problem.dtype.itemsize
    order = image_order(len(problem.sizes))
    whole = builder.scratch(problem.dtype, a.tensor.sizes, order, VECTOR_BYTES // size if problem.depth >= 8 else 1)
    offset, seam = whole.offset, a.seam or CHANNELS
    for source in a.sources:
        place = replace(whole, sizes=source.sizes, offset=offset, alignment=math.gcd(offset, VECTOR_BYTES))
        copy = _with_repeats(place, source.repeats, False)
        copy_into(builder, Operand(_with_repeats(source.tensor, source.repeats, True)), copy, {}, 2 * CHANNELS)
        offset += source.sizes[seam] * whole.strides[seam] * size
    yield replace(problem, a=Operand(whole))


@triton.jit
def add_taps(
    source: Hook,
    target: Target,
    size: tl.tensor,
    sizes: tl.tuple,
    taps: tl.tuple,
    copies: tl.tensor,
    repeats: tl.tuple,
    ACCUMULATOR: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The filter reversed, and added up over a shift for each of a pixel's copies."""
    await_inputs(OVERLAP)
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    digits = unravel(tl.minimum(lane, size - 1), sizes)
    total = tl.zeros([LANES], ACCUMULATOR)
    for copy in range(copies):
        shift = unravel(tl.cast(copy, tl.int32), repeats)
        index, exists = digits[:2] + (digits[-1],), True
        for i in tl.static_range(len(taps)):
            tap = taps[i] - 1 - digits[2 + i] + shift[i]
            index, exists = index + (tap,), exists & (tap >= 0) & (tap < taps[i])
        total += read_factor(source, index, [exists for _ in index]).to(ACCUMULATOR)
    store(target, total, digits[:2] + (digits[-1],) + digits[2:-1], [lane < size for _ in digits], None)


def _transposed(axis: Axis, times: int) -> Axis:
    return Axis(
        axis.output, axis.input // times, axis.filter + times - 1, times, axis.dilation, axis.span - 1 - axis.left
    )


@contextmanager
def _upsampled(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    (source,), device, order = problem.a.sources, builder.device, channels_last(len(problem.sizes))
    window = tuple(map(_transposed, problem.window, source.repeats[3:]))
    sizes = (*problem.b.tensor.sizes[:3], *(axis.filter for axis in window))
    summed = builder.scratch(problem.dtype, sizes, order, VECTOR_BYTES // problem.dtype.itemsize)
    args = (
        arguments.factor_hook(problem.b, device, None),
        arguments.target(summed, device, None),
        math.prod(sizes),
        tuple(arguments.divisor(sizes[axis]) for axis in order),
        tuple(axis.filter for axis in problem.window),
        math.prod(source.repeats),
        tuple(map(arguments.divisor, source.repeats[3:])),
        *map(tl.constexpr, (TRITON_TYPES[problem.accumulator], _LANES, device.overlaps_launches)),
    )
    builder.steps.append(Launch("repack", add_taps, cdiv(math.prod(sizes), _LANES), args, {"num_warps": 4}))
    yield replace(
        problem, direction=Direction.BACKWARD_DATA, window=window, a=Operand(source.tensor), b=Operand(summed)
    )


def _upsampling(problem: ConvProblem, device: Device) -> Rewrite | Refusal:
    repeats = problem.a.sources[0].repeats[3:]
    suits = (
        (axis.stride, axis.mode) == (1, "zeros")
        and max(axis.left, axis.right) < axis.span
        and 1 in (axis.dilation, times)
        for axis, times in zip(problem.window, repeats, strict=True)
    )
    if len(problem.a.sources) > 1 or problem.dtype not in dtypes.REAL or not all(suits):
        return Refusal("upsampled", "it is for one real source, at stride 1, with less padding than a window")
    growth = math.prod(
        (axis.filter + times - 1) / axis.filter for axis, times in zip(problem.window, repeats, strict=True)
    )
    moved = problem.b.tensor.bytes * growth
    if moved >= 2**31:
        return Refusal("upsampled", "it counts its filter in 32 bits")
    around, seconds = functools.partial(_upsampled, problem=problem), PASS_SECONDS + pass_seconds(4 * moved, device)
    return Rewrite("upsampled_{}", around, 1 / math.prod(repeats), seconds=seconds)


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    a = problem.a
    moved = Work(memory=(a.tensor.bytes + sum(each.bytes for each in a.tensors)) / problem.pixels)
    rate, seconds = shared_seconds(moved, STREAMING, device), len(a.sources) * PASS_SECONDS
    return [
        Rewrite("copied_{}", functools.partial(_copied, problem=problem), 1, rate, seconds),
        _upsampling(problem, device),
    ]
