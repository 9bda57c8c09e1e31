"""A pointwise layer treats every pixel alike, so its spatial axes can be walked as one."""

import itertools
import math
from dataclasses import replace

from ...problem.conv import ConvProblem
from ...problem.expression import Result
from ...problem.geometry import Direction
from ...problem.strided import Strided
from ...problem.window import MAX_LENGTH, Axis

PIXELS = 3
_IMAGES = 1


def is_pointwise(problem: ConvProblem) -> bool:
    return all((axis.filter, axis.stride, axis.left, axis.output) == (1, 1, 0, axis.input) for axis in problem.window)


def flattened(problem: ConvProblem, batch: bool = False) -> ConvProblem | None:
    """A pointwise layer as a 1-D one, of a single image with `batch`. None if some tensor tells the axes apart."""
    weight, lengths = problem.direction is Direction.BACKWARD_WEIGHT, problem.a.tensor.sizes
    axes = [_IMAGES] * batch + list(range(PIXELS, len(lengths)))
    moving, area = [axis for axis in axes if lengths[axis] > 1], math.prod(lengths[axis] for axis in axes)
    joins = (
        tensor.strides[outer] == tensor.strides[inner] * lengths[inner]
        for tensor in problem.images
        for outer, inner in itertools.pairwise(moving)
    )
    if area > MAX_LENGTH or not all(joins):
        return None

    def image(tensor: Strided) -> Strided:
        sizes = [1 if axis in axes else size for axis, size in enumerate(tensor.sizes[:PIXELS])]
        length, step = math.prod(tensor.sizes[axis] for axis in axes), tensor.strides[(moving or axes)[-1]]
        return replace(tensor, sizes=(*sizes, length), strides=(*tensor.strides[:PIXELS], step))

    def filters(tensor: Strided) -> Strided:
        return replace(tensor, sizes=(*tensor.sizes[:PIXELS], 1), strides=(*tensor.strides[:PIXELS], 0))

    change = filters if weight else image
    sizes = change(replace(problem.written[0], sizes=problem.sizes)).sizes

    def result(old: Result) -> Result:
        tensor, summed = change(old.tensor), tuple(axis for axis in old.summed if axis < PIXELS)
        return replace(old, tensor=tensor, summed=summed + (PIXELS,) * (tensor.sizes[PIXELS] < sizes[PIXELS]))

    return replace(
        problem,
        window=(Axis(area, area, 1),),
        a=problem.a.mapped(image),
        b=problem.b.mapped(image if weight else filters),
        sizes=sizes,
        epilogue=problem.epilogue.mapped(change),
        results=tuple(map(result, problem.results)),
    )
