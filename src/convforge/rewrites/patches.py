"""Patches: windows that tile the image, as in a patch embedding, make a pointwise layer.

Each window's pixels become the channels of one. That is a permutation, so the copy is no larger than the image.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..kernels.common import elementwise
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.staging import copy_into
from ..kernels.cost import PASS_SECONDS
from ..kernels.family import PlanBuilder, Refusal, cdiv
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided, dense_strides
from ..problem.window import Axis, Window
from ..runtime.device import Device
from .rewrite import Rewrite, finishing, pass_seconds, seen_as, sum_type, summing_into

_LONG_RUN = 8  # elements, from which a pass that moves runs keeps up with memory


def _image(problem: ConvProblem) -> Strided:
    return problem.written[0] if problem.direction is Direction.BACKWARD_DATA else problem.a.tensor


def _split(tensor: Strided, window: Window, image: bool) -> Strided:
    """The axes [G, N, C, windows..., taps...] of an image, or the same of a filter, which has one window."""
    lengths, steps = tensor.sizes[3:], tensor.strides[3:]
    windows = [axis.output if image and n > 1 else 1 for axis, n in zip(window, lengths, strict=True)]
    taps = [min(axis.filter, n) for axis, n in zip(window, lengths, strict=True)]
    jumps = [axis.filter * step for axis, step in zip(window, steps, strict=True)]
    return replace(tensor, sizes=(*tensor.sizes[:3], *windows, *taps), strides=(*tensor.strides[:3], *jumps, *steps))


class _Folding:
    """Makes the pointwise layer's tensors. A window's channel and taps keep the order that they have in the image."""

    def __init__(self, builder: PlanBuilder, problem: ConvProblem) -> None:
        self.builder, self.window = builder, problem.window
        taps = range(1, 1 + len(self.window))
        self.order = (*taps, 0) if _image(problem).strides[CHANNELS] == 1 else (0, *taps)

    def scratch(self, dtype: torch.dtype, sizes: Sequence[int], axis: int = CHANNELS) -> tuple[Strided, Strided]:
        """For sizes from `_split`: a tensor with the taps folded into `axis`, and the same memory unfolded."""
        outer, inner = list(sizes[: -len(self.window)]), (sizes[axis], *sizes[-len(self.window) :])
        outer[axis] = math.prod(inner)
        folded = self.builder.scratch(dtype, outer, channels_last(len(outer)), VECTOR_BYTES // dtype.itemsize)
        channel, *taps = (step * folded.strides[axis] for step in dense_strides(inner, self.order))
        strides = (*folded.strides[:axis], channel, *folded.strides[axis + 1 :], *taps)
        return folded, replace(folded, sizes=tuple(sizes), strides=strides)

    def operand(self, operand: Operand, image: bool, axis: int = CHANNELS) -> Operand:
        apart = operand.mapped(functools.partial(_split, window=self.window, image=image))
        folded, target = self.scratch(operand.tensor.dtype, apart.tensor.sizes, axis)
        copy_into(self.builder, apart, target, {}, -1)
        return Operand(folded)


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem) -> Iterator[ConvProblem]:
    folding, backward = _Folding(builder, problem), problem.direction is Direction.BACKWARD_DATA
    layer = replace(problem, window=tuple(Axis(axis.output, axis.output, 1) for axis in problem.window))
    if backward:
        layer = replace(layer, b=folding.operand(problem.b, False, axis=1))
    else:
        layer = replace(layer, a=folding.operand(problem.a, True))
    if problem.direction is Direction.FORWARD:
        yield replace(layer, b=folding.operand(problem.b, False))
        return
    axes = [(axis, axis + len(problem.window)) if axis > CHANNELS else (axis,) for axis in range(len(problem.sizes))]
    given = seen_as(problem, functools.partial(_split, window=problem.window, image=backward), axes)
    total, apart = folding.scratch(sum_type(problem), given.sizes)
    yield summing_into(layer, total)
    elementwise.launch(builder, finishing(given, apart), "repack")


def rewrites(problem: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    backward = problem.direction is Direction.BACKWARD_DATA
    tiles = (
        (axis.stride, axis.span, axis.left) == (axis.filter, axis.filter, 0)
        and (axis.reach == axis.input if backward else axis.reach <= axis.input)
        for axis in problem.window
    )
    if not all(tiles) or problem.taps == 1 or problem.groups > 1:
        return [Refusal("patches", "it is for windows that tile the image without padding, in one group")]
    moved = 2 * (problem.columns if backward else problem.depth) * problem.taps * problem.dtype.itemsize
    if _image(problem).strides[CHANNELS] != 1:  # only a window's last taps are then neighbours
        moved *= cdiv(_LONG_RUN, problem.window[-1].filter)
    around = functools.partial(_around, problem=problem)
    return [Rewrite("patches_{}", around, rate=pass_seconds(moved, device), seconds=2 * PASS_SECONDS)]
