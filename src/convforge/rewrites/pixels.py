"""Merged pixels: a pointwise layer whose channels fill no vector takes neighbouring pixels as one.

A row of 35 halves starts anywhere, but eight such rows start on 16 bytes. So the neighbours become groups that share
a filter, and those are merged.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.planes import PIXELS, flattened, is_pointwise
from ..kernels.common.staging import stage
from ..kernels.cost import PASS_SECONDS
from ..kernels.family import PlanBuilder, Refusal
from ..problem.conv import ConvProblem, Operand
from ..problem.geometry import Direction
from ..problem.strided import VECTOR_BYTES, Strided
from ..problem.window import Axis
from ..runtime.device import Device
from . import groups
from .rewrite import Rewrite, seen_as

_MAX_WIDTH = 512  # past it, the zeros cost more than a copy with padded rows


def _as_groups(tensor: Strided, n: int) -> Strided:
    _, _, channels, pixels = tensor.sizes
    step = tensor.strides[PIXELS]
    return replace(tensor, sizes=(n, 1, channels, pixels // n), strides=(step, 0, tensor.strides[CHANNELS], step * n))


def _per_channel(tensor: Strided) -> bool:
    return tensor.strides[PIXELS] == 0 and tensor.strides[CHANNELS] != 0


def _repeated(builder: PlanBuilder, tensor: Strided) -> Strided:
    """An operand such as a bias, once for each of the neighbours."""
    copy = stage(builder, Operand(replace(tensor, sizes=(*tensor.sizes[:PIXELS], 1))), channels_last(4))
    return replace(copy.tensor, sizes=tensor.sizes)


@contextmanager
def _around(builder: PlanBuilder, problem: ConvProblem, n: int) -> Iterator[ConvProblem]:
    view, length = functools.partial(_as_groups, n=n), problem.pixels // n
    layer = seen_as(replace(problem, window=(Axis(length, length, 1),), a=problem.a.mapped(view)), view)
    epilogue = layer.epilogue.mapped(lambda tensor: _repeated(builder, tensor) if _per_channel(tensor) else tensor)
    shared = problem.b.mapped(lambda tensor: replace(tensor, sizes=(n, *tensor.sizes[1:])))
    with groups.merged(builder, replace(layer, b=shared, epilogue=epilogue), n) as inner:
        yield inner


def rewrites(given: ConvProblem, device: Device) -> list[Rewrite | Refusal]:
    suits = is_pointwise(given) and given.groups == 1 and given.direction is not Direction.BACKWARD_WEIGHT
    if (problem := flattened(given, batch=True) if suits else None) is None:
        return [Refusal("merged", "it is for 1x1 filters at stride 1 without padding, in one group, and makes images")]
    channels = (problem.depth, problem.columns)
    n = VECTOR_BYTES // math.gcd(VECTOR_BYTES, *(count * problem.dtype.itemsize for count in channels))
    if n == 1 or problem.pixels % n or n * max(channels) > _MAX_WIDTH:
        return [Refusal("merged", "it is for a few channels that fill no vector, and pixels that make whole runs")]
    biases = [tensor for tensor in problem.epilogue.operands if _per_channel(tensor)]
    rows = [*problem.a.tensors, *(tensor for tensor in problem.images if tensor not in biases)]
    if not all(groups.adjacent(_as_groups(tensor, n)) for tensor in rows) or any(r.summed for r in problem.results):
        return [Refusal("merged", "it needs channels-last images without gaps, and takes no sums of its results")]
    around = functools.partial(_around, problem=problem, n=n)
    return [Rewrite("merged_{}", around, 1 / n, seconds=PASS_SECONDS * (1 + len(biases)))]
