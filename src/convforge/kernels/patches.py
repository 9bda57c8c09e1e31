"""The patches family: windows that tile the image, as in a patch embedding, make a pointwise layer.

Each window's pixels become the channels of one. That is a permutation, so the copy is no larger than the image.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..problem.conv import ConvProblem, Operand
from ..problem.expression import ElementwiseProblem, Expression, Fused, Result
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided, dense_strides
from ..problem.window import Axis, Window
from ..runtime.device import Device
from . import rewrites
from .common import elementwise
from .common.arguments import CHANNELS
from .common.staging import copying
from .family import Offer, Recipe, Refusal

_BYTES_PER_SECOND = 1.5e10  # that one processor permutes


def _split(tensor: Strided, window: Window, image: bool) -> Strided:
    """The axes [G, N, C, windows..., taps...] of an image, or the same of a filter, which has one window."""
    lengths, steps = tensor.sizes[3:], tensor.strides[3:]
    windows = [axis.output if image and n > 1 else 1 for axis, n in zip(window, lengths, strict=True)]
    taps = [min(axis.filter, n) for axis, n in zip(window, lengths, strict=True)]
    jumps = [axis.filter * step for axis, step in zip(window, steps, strict=True)]
    return replace(tensor, sizes=(*tensor.sizes[:3], *windows, *taps), strides=(*tensor.strides[:3], *jumps, *steps))


class _Folding:
    """Makes the pointwise layer's tensors. A window's channel and taps keep the order that they have in the image."""

    def __init__(self, recipe: Recipe, problem: ConvProblem) -> None:
        self.recipe, self.window = recipe, problem.window
        image = problem.written[0] if problem.direction is Direction.BACKWARD_DATA else problem.a.tensor
        taps = range(1, 1 + len(self.window))
        self.order = (*taps, 0) if image.strides[CHANNELS] == 1 else (0, *taps)

    def scratch(self, dtype: torch.dtype, sizes: Sequence[int], axis: int = CHANNELS) -> tuple[Strided, Strided]:
        """For sizes from `_split`: a tensor with the taps folded into `axis`, and the same memory unfolded."""
        outer, inner = list(sizes[: -len(self.window)]), (sizes[axis], *sizes[-len(self.window) :])
        outer[axis] = math.prod(inner)
        order = (0, 1, *range(3, len(outer)), CHANNELS)
        folded = self.recipe.scratch(dtype, outer, order, VECTOR_BYTES // dtype.itemsize)
        channel, *taps = (step * folded.strides[axis] for step in dense_strides(inner, self.order))
        strides = (*folded.strides[:axis], channel, *folded.strides[axis + 1 :], *taps)
        return folded, replace(folded, sizes=tuple(sizes), strides=strides)

    def operand(self, operand: Operand, image: bool, axis: int = CHANNELS) -> Operand:
        apart = operand.mapped(functools.partial(_split, window=self.window, image=image))
        folded, target = self.scratch(operand.tensor.dtype, apart.tensor.sizes, axis)
        elementwise.launch(self.recipe, copying(apart, target), "prologue" if operand.prologue else "repack")
        return Operand(folded)

    def result(self, problem: ConvProblem, image: bool) -> tuple[Strided, ElementwiseProblem]:
        """Where the pointwise layer puts its sum, and the pass that runs the epilogue on that."""
        split, rank = functools.partial(_split, window=self.window, image=image), len(self.window)
        sizes = split(replace(problem.written[0], sizes=problem.sizes)).sizes
        folded, apart = self.scratch(rewrites.sum_type(problem), sizes)
        results = tuple(
            replace(r, tensor=split(r.tensor), summed=(*r.summed, *(a + rank for a in r.summed if a > CHANNELS)))
            for r in problem.results
        )
        if rewrites.is_plain(problem):
            return folded, copying(Operand(apart), results[0].tensor)
        function = replace(problem.epilogue, operands=(apart, *map(split, problem.epilogue.operands)))
        return folded, ElementwiseProblem(sizes, function, results)


def _pointwise(recipe: Recipe, problem: ConvProblem) -> tuple[ConvProblem, ElementwiseProblem | None]:
    """Adds the passes that come before the pointwise layer, and returns it with the pass that follows."""
    folding = _Folding(recipe, problem)
    layer = replace(problem, window=tuple(Axis(axis.output, axis.output, 1) for axis in problem.window))
    if problem.direction is Direction.BACKWARD_DATA:
        layer = replace(layer, b=folding.operand(problem.b, False, axis=1))
    else:
        layer = replace(layer, a=folding.operand(problem.a, True))
    if problem.direction is Direction.FORWARD:
        return replace(layer, b=folding.operand(problem.b, False)), None
    total, after = folding.result(problem, problem.direction is Direction.BACKWARD_DATA)
    unchanged = Fused(Expression.identity(problem.accumulator))
    return replace(layer, sizes=total.sizes, epilogue=unchanged, results=(Result(total),)), after


def _build(recipe: Recipe, problem: ConvProblem, name: str) -> None:
    layer, after = _pointwise(recipe, problem)
    rewrites.build(recipe, layer, name)
    if after is not None:
        elementwise.launch(recipe, after, "repack")


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    backward = problem.direction is Direction.BACKWARD_DATA
    tiles = (
        (axis.stride, axis.span, axis.left) == (axis.filter, axis.filter, 0)
        and (axis.reach == axis.input if backward else axis.reach <= axis.input)
        for axis in problem.window
    )
    if not all(tiles) or problem.taps == 1 or problem.groups > 1:
        return [Refusal("patches", "it is for windows that tile the image without padding, in one group")]
    layer = _pointwise(Recipe(device), problem)[0]
    channels = problem.columns if backward else problem.depth
    moving = 2 * channels * problem.taps * problem.dtype.itemsize / _BYTES_PER_SECOND / device.processors
    return [
        Offer(
            f"patches_{each.name}",
            functools.partial(_build, problem=problem, name=each.name),
            each.seconds + moving * problem.pixels,
            each.rate + moving,
            each.size_class,
        )
        for each in rewrites.offers(layer, device)
    ]
