"""Folded results: for layers with a few channels in the result, such as a network's last, or its first going backward.

They would leave a tile nearly empty. So a block of neighbouring results becomes the channels of one, under a longer
filter that has zeros where a tap does not reach. Neighbours share most of their sources, which are then read once.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import triton.language as tl

from ...kernels import cost
from ...kernels.common import arguments
from ...kernels.common.arguments import channels_last
from ...kernels.common.staging import repeats_input
from ...kernels.common.sums import routed
from ...kernels.common.terms import terms
from ...kernels.family import PlanBuilder, Refusal, cdiv
from ...problem import dtypes
from ...problem.conv import ConvProblem, Operand
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES, memory_order
from ...problem.window import Axis
from ...runtime.device import Device
from ...runtime.steps import Integer, Launch
from ..rewrite import Rewrite, in_rows, lies_in_rows, pass_seconds, rows, sum_type, summing_into
from .kernels import Fold, Walk, fold_filter, unfold

_WIDTH = 32  # of the narrowest tile
_MAX_COLUMNS = 8
_MAX_STRIDE = 8
_MAX_FOLDED = 4096  # channels, which only the phases of a long stride come near
_ROW_BYTES = 128  # that TMA moves at a time
_LANES = 1024
_LINES = 8


def _block(problem: ConvProblem) -> list[int]:
    """Going backward it holds every phase. The last axis then grows to fill the tile."""
    backward, last = problem.direction is Direction.BACKWARD_DATA, problem.window[-1]
    block = [axis.stride if backward else 1 for axis in problem.window]
    most = _MAX_STRIDE * last.stride if backward else _MAX_STRIDE // last.stride
    while last.filter > last.stride and 2 * block[-1] <= most and 2 * math.prod(block) * problem.columns <= _WIDTH:
        block[-1] *= 2
    return block


def _fold(axis: Axis, block: int, backward: bool) -> tuple[Axis, Fold]:
    """The folded layer always runs forward."""
    fold = functools.partial(Fold, arguments.divisor(block), axis.filter)
    if not backward:
        taps = (block - 1) * axis.stride + axis.filter
        folded = Axis(axis.input, cdiv(axis.output, block), taps, block * axis.stride, 1, axis.left)
        return folded, fold(0, -axis.stride, 1)
    left = max((axis.filter - 1 - axis.left) // axis.stride, 0)
    taps = left + (block - 1 + axis.left) // axis.stride + 1
    folded = Axis(axis.output, cdiv(axis.input, block), taps, block // axis.stride, 1, left)
    return folded, fold(axis.left + left * axis.stride, 1, -axis.stride)


def _row(problem: ConvProblem, stride: int) -> int:
    """Pixels that the folded layer reads as one: those of its whole `stride`, if they are narrow."""
    narrow = stride * problem.depth * problem.dtype.itemsize <= _ROW_BYTES
    return stride if narrow and not problem.a.prologue and lies_in_rows(problem.a.tensor, stride) else 1


def _to_whole_rows(axis: Axis, fold: Fold) -> tuple[Axis, Fold]:
    """With more zeros at both ends of the filter."""
    wide = in_rows(axis, 1)
    longer = replace(axis, filter=wide.filter * axis.stride, left=wide.left * axis.stride)
    return longer, fold._replace(first=fold.first - (longer.left - axis.left) * fold.per_tap)


def _before(builder: PlanBuilder, problem: ConvProblem) -> ConvProblem:
    """Adds the pass that makes the folded layer's filter, and returns that layer."""
    device, block, backward = builder.device, _block(problem), problem.direction is Direction.BACKWARD_DATA
    axes = [_fold(axis, n, backward) for axis, n in zip(problem.window, block, strict=True)]
    if (row := _row(problem, axes[-1][0].stride)) > 1:
        axes[-1] = _to_whole_rows(*axes[-1])
    window, folds = zip(*axes, strict=True)
    order, columns = channels_last(len(problem.sizes)), cdiv(math.prod(block) * problem.columns, 8) * 8
    sizes = (1, cdiv(columns, _WIDTH) * _WIDTH, problem.depth, *(axis.filter for axis in window))
    pitch = 1 if row > 1 else VECTOR_BYTES // problem.dtype.itemsize
    filters = builder.scratch(problem.b.tensor.dtype, sizes, order, pitch)
    args = (
        arguments.factor_hook(problem.b, device, None),
        arguments.target(filters, device, None),
        math.prod(sizes),
        tuple(arguments.divisor(sizes[axis]) for axis in order[1:]),
        folds,
        arguments.divisor(problem.columns),
        *map(tl.constexpr, (_LANES // 4, device.overlaps_launches)),
    )
    label = "prologue" if problem.b.prologue else "repack"
    builder.steps.append(Launch(label, fold_filter, cdiv(math.prod(sizes), _LANES // 4), args, {"num_warps": 4}))

    sizes = (1, problem.batch, columns, *(axis.output for axis in window))
    # Only a type that keeps NaN shows which sums the zeros spoilt.
    dtype = sum_type(problem) if problem.written[0].dtype in dtypes.HALF else problem.accumulator
    sums = builder.scratch(dtype, sizes, order)
    image = problem.a
    if row > 1:
        window = (*window[:-1], in_rows(window[-1], 1))
        image, filters = Operand(rows(image.tensor, row)), rows(filters, row)
    layer = summing_into(problem, sums)
    return replace(layer, direction=Direction.FORWARD, window=window, a=image, b=Operand(filters))


def _after(builder: PlanBuilder, problem: ConvProblem, layer: ConvProblem) -> None:
    device, lines = builder.device, _LINES if len(problem.window) > 1 else 1
    counts = (*problem.sizes[:-2], cdiv(problem.sizes[-2], lines), problem.sizes[-1])
    order, lanes = memory_order(problem.written[0].strides), math.prod(counts)
    walk = Walk(
        Integer(lanes, wide=lanes > 2**30),
        tuple(arguments.divisor(counts[axis], lanes > 2**30) for axis in order),
        tuple(tl.constexpr(order.index(axis)) for axis in range(len(order))),
        problem.sizes[-2],
        tl.constexpr(lines),
    )
    with routed(builder, problem.sizes, problem.results, vector_axis=None) as targets:
        args = (
            arguments.view(layer.written[0], device, None),
            terms(problem, device) if problem.dtype.is_floating_point else None,
            arguments.epilogue_hook(problem.epilogue, device, None),
            targets,
            walk,
            tuple(map(tl.constexpr, _block(problem))),
            *map(tl.constexpr, (problem.columns, _LANES // lines, device.overlaps_launches)),
        )
        builder.steps.append(Launch("repack", unfold, cdiv(lanes, _LANES // lines), args, {"num_warps": 4}))


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    yield (layer := _before(builder, problem))
    _after(builder, problem, layer)


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    if problem.direction is Direction.BACKWARD_WEIGHT or problem.groups > 1 or problem.columns > _MAX_COLUMNS:
        return [Refusal("folded", f"it is for images of at most {_MAX_COLUMNS} channels as the result, in one group")]
    if repeats_input(problem) or any(axis.dilation > 1 for axis in problem.window) or problem.dtype.itemsize > 4:
        return [Refusal("folded", "it takes no dilation, no padding but zeros, and no fp64")]
    spread = math.prod(axis.stride for axis in problem.window) if problem.direction is Direction.BACKWARD_DATA else 1
    if not 1 < (block := math.prod(_block(problem))) <= _MAX_FOLDED // problem.columns:
        return [Refusal("folded", f"no block of results both shares sources and has at most {_MAX_FOLDED} channels")]
    unfolding = cost.shared_seconds(cost.Work(gathered=spread * problem.columns), cost.PERMUTING, device)
    if problem.depth < _MAX_COLUMNS:  # so small an image leaves nothing for the round trip of the sums to hide behind
        unfolding += pass_seconds(2 * spread * problem.columns * problem.accumulator.itemsize, device)
    return [Rewrite("folded_{}", functools.partial(_around, problem=problem), spread / block, unfolding)]
