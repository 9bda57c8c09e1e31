"""A pass before the main kernel that does what it cannot: a prologue, a change of layout, or padding
that repeats the input. One pass does all three, and its copy is no larger than the padded operand."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...problem.conv import ConvProblem, Operand
from ...problem.expression import ElementwiseProblem, Expression, Fused, Result
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES
from ...problem.window import Window
from ..family import Recipe
from . import elementwise
from .arguments import CHANNELS

_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def repeats_input(problem: ConvProblem) -> bool:
    return any(axis.mode != "zeros" for axis in problem.window)


def stage(
    recipe: Recipe, operand: Operand, order: Sequence[int], window: Window = (), pitched: bool = False
) -> Operand:
    """A copy with its axes in `order`. With `pitched`, each of its innermost lines starts on 16 bytes."""
    source = operand.tensor
    borders = {3 + i: axis for i, axis in enumerate(window) if axis.mode != "zeros"}
    sizes = tuple(borders[i].reach if i in borders else size for i, size in enumerate(source.sizes))
    copy = target = recipe.scratch(source.dtype, sizes, order, VECTOR_BYTES // source.dtype.itemsize if pitched else 1)
    function = operand.prologue
    if function is None:  # move the bits untouched
        raw = _RAW[source.dtype.itemsize]
        function, target = Fused(Expression.identity(raw), (replace(source, dtype=raw),)), replace(copy, dtype=raw)
    label = "prologue" if operand.prologue else "repack"
    elementwise.launch(recipe, ElementwiseProblem(sizes, function, (Result(target),)), label, borders, order[-1])
    return Operand(copy)


def staged(recipe: Recipe, problem: ConvProblem, a: bool, b: bool, pitched: bool = True) -> ConvProblem:
    """The problem over channels-last copies of the chosen operands. Only zeros are left to pad with."""
    spatial = range(3, len(problem.sizes))
    image_order = (1, *spatial, 0, CHANNELS)
    if a or repeats_input(problem):
        window = tuple(axis.padded() for axis in problem.window)
        problem = replace(problem, a=stage(recipe, problem.a, image_order, problem.window, pitched), window=window)
    if b:
        order = image_order if problem.direction is Direction.BACKWARD_WEIGHT else (0, 1, *spatial, CHANNELS)
        problem = replace(problem, b=stage(recipe, problem.b, order, pitched=pitched))
    return problem
