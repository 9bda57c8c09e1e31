"""Unrolled taps: those along the last axis become channels, for long strides and for long filters over few channels.

In a channels-last image one window's taps and channels are neighbours already. So the inner image is a view whose
rows overlap, and its last axis has one tap and no stride. Only padding, or rows that start anywhere, need a copy.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common import elementwise
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.staging import repeated_borders
from ..kernels.cost import PASS_SECONDS
from ..kernels.family import PlanBuilder, Refusal, cdiv
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided
from ..problem.window import MAX_LENGTH, Axis
from ..runtime.device import Device
from .rewrite import (
    Rewrite,
    dense_copy,
    finishing,
    lies_dense,
    pass_seconds,
    seen_as,
    sum_type,
    summing_into,
)

_SHORT_STRIDE = 8  # that TMA can walk
_FEW_CHANNELS_BYTES = 32
_PADDING_BYTES = 4  # that cost as much as reading an element alone, as a copy with more channels does


def _pitch(problem: ConvProblem) -> int:
    """Channels, with the zeros that start each window on a vector, unless those would triple the products."""
    lanes = VECTOR_BYTES // problem.dtype.itemsize
    unit = lanes // math.gcd(lanes, problem.window[-1].stride)
    padded = cdiv(problem.depth, unit) * unit
    return padded if padded < 3 * problem.depth else problem.depth


def _unrolled(tensor: Strided, depth: int, count: int = 1, step: int = 0) -> Strided:
    """`count` rows of `depth` neighbours, `step` apart."""
    sizes = (*tensor.sizes[:CHANNELS], depth, *tensor.sizes[3:-1], count)
    return replace(tensor, sizes=sizes, strides=(*tensor.strides[:CHANNELS], 1, *tensor.strides[3:-1], step))


def _copies_image(problem: ConvProblem) -> bool:
    last, image = problem.window[-1], problem.a.tensor
    pads = last.left or last.reach > last.input or repeated_borders(problem.window)
    rows = _unrolled(image, 2).vector_bytes(CHANNELS)
    return bool(pads or problem.a.prologue) or not lies_dense(image, _pitch(problem)) or rows < VECTOR_BYTES


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    *outer, last = problem.window
    image, pitch, rank = problem.a.tensor, _pitch(problem), len(problem.sizes)
    if _copies_image(problem):
        padding = {rank - 1: last} if last.left or last.reach > last.input else {}
        image = dense_copy(builder, problem.a, pitch, repeated_borders(problem.window) | padding)
    depth, window = last.filter * pitch, (*(axis.padded() for axis in outer), Axis(last.output, last.output, 1))
    layer = replace(problem, window=window, a=Operand(_unrolled(image, depth, last.output, last.stride * pitch)))
    view = functools.partial(_unrolled, depth=depth)
    if problem.direction is Direction.FORWARD:
        as_given = not problem.b.prologue and lies_dense(problem.b.tensor, pitch)
        yield replace(
            layer, b=Operand(view(problem.b.tensor if as_given else dense_copy(builder, problem.b, pitch, {})))
        )
    elif all(lies_dense(tensor, pitch) for tensor in (*problem.written, *problem.epilogue.operands)):
        yield seen_as(layer, view)
    else:
        total = builder.scratch(sum_type(problem), (*problem.sizes[:2], pitch, *problem.sizes[3:]), channels_last(rank))
        yield summing_into(layer, view(total))
        elementwise.launch(builder, finishing(problem, replace(total, sizes=problem.sizes)), "repack")


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    last, size = problem.window[-1], problem.dtype.itemsize
    if problem.direction is Direction.BACKWARD_DATA or problem.groups > 1 or last.dilation > 1 or last.filter == 1:
        return [
            Refusal(
                "unrolled",
                "it is for forward and backward weight in one group, with neighbouring taps along the last axis",
            )
        ]
    if last.stride <= _SHORT_STRIDE and problem.depth * size >= _FEW_CHANNELS_BYTES:
        return [
            Refusal(
                "unrolled",
                f"it is for strides past {_SHORT_STRIDE}, or fewer than {_FEW_CHANNELS_BYTES} bytes of channels",
            )
        ]
    if last.filter * _pitch(problem) > MAX_LENGTH:
        return [Refusal("unrolled", f"it takes windows of at most {MAX_LENGTH} elements along the last axis")]
    copies, pitch = _copies_image(problem), _pitch(problem)
    each = pass_seconds((problem.depth + pitch) * size + (pitch > problem.depth) * pitch * _PADDING_BYTES, device)
    rate = copies * each * math.prod(axis.stride for axis in problem.window)
    return [
        Rewrite("unrolled_{}", functools.partial(_around, problem=problem), rate=rate, seconds=PASS_SECONDS * copies)
    ]
