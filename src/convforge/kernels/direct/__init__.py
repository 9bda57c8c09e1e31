"""The direct family, in plain Triton: depthwise layers, and other groups of a few channels."""

import functools
import math

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES
from ...runtime.device import Device
from ..family import Offer, Refusal
from . import plan, stencil
from .plan import Shape

_MAX_PAIRS = 16  # of an input and an output channel, in a group
_MAX_STRIDE = 8
_MAX_PRODUCTS = 512  # unrolled; compile time grows faster than they do
_SECONDS_PER_PRODUCT = 1e-11  # on one processor, at half of the FMA units' rate


def _shape(problem: ConvProblem, rows: int, columns: int, vector: int, spread: bool = False) -> Shape:
    """The patch along the last two axes; 0 leaves an axis's taps to a loop."""
    backward, wanted = problem.direction is Direction.BACKWARD_DATA, (0, rows, columns)[-len(problem.window) :]
    walks = [stencil.walk(axis, backward, max(n, 1), n > 0) for axis, n in zip(problem.window, wanted, strict=True)]
    if spread and walks[-1].stride == 1:
        walks[-1] = walks[-1]._replace(spacing=32)
    most = VECTOR_BYTES // problem.dtype.itemsize
    return Shape(tuple(walks), math.gcd(min(vector, most), problem.groups))


def _shapes(problem: ConvProblem) -> list[Shape]:
    """The likely best first."""
    shape, small = functools.partial(_shape, problem), math.prod(axis.filter for axis in problem.window[-2:]) <= 9
    if plan.groups_innermost(problem) and problem.a.tensor.strides[plan.GROUPS] == 1:
        found = [shape(0, 8, 4), shape(0, 4, 8), shape(0, 4, 4), shape(0, 8, 2), shape(0, 16, 2)]
        if small:
            found += [shape(2, 4, 4), shape(2, 2, 8), shape(2, 2, 4), shape(1, 4, 4), shape(4, 4, 2)]
        elif problem.taps <= 25:
            found += [shape(2, 4, 2)]
        return found
    if plan.groups_innermost(problem):
        return [shape(0, 8, 1)]
    if len(problem.window) == 1:
        return [shape(0, 1, 1), shape(0, 2, 1), shape(0, 4, 1), shape(0, 8, 1), shape(0, 16, 1)] + [
            shape(0, 4, 1, True),
            shape(0, 8, 1, True),
        ] * small
    found = [shape(8, 0, 1), shape(16, 0, 1)]
    if problem.taps <= 27:
        found += [shape(4, 1, 1), shape(8, 1, 1), shape(4, 2, 1)]
    return found + [shape(0, 4, 1), shape(0, 8, 1)]


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    weight = problem.direction is Direction.BACKWARD_WEIGHT
    pairs = problem.depth * problem.sizes[1 if weight else 2]
    if pairs > _MAX_PAIRS or problem.groups == 1:
        return [Refusal("direct", f"it is for many groups, each with at most {_MAX_PAIRS} pairs of channels")]
    if any(axis.stride > _MAX_STRIDE for axis in problem.window):
        return [Refusal("direct", f"it unrolls strides of at most {_MAX_STRIDE}")]
    if problem.pixels >= 2**30:
        return [Refusal("direct", "it counts pixels in 32 bits")]
    rate = problem.flops_per_pixel / 2 * _SECONDS_PER_PRODUCT / device.processors * (1 if pairs == 1 else 4)
    shapes = [shape for shape in _shapes(problem) if stencil.size(shape.walks) <= _MAX_PRODUCTS]
    build = plan.build_weight if weight else plan.build_taps
    named = {shape.name: shape for shape in shapes or [_shape(problem, 0, 0, 1)]}
    return [
        Offer(
            name, functools.partial(build, problem=problem, shape=shape), rate * problem.pixels, rate * (1 + rank / 100)
        )
        for rank, (name, shape) in enumerate(named.items())
    ]
