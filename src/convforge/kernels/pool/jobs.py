"""Build the `Job` that both pooling kernels take."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton.language as tl

from ...problem import dtypes
from ...problem.indices import no_winner
from ...problem.pool import Indices, PoolProblem
from ...problem.strided import Strided, memory_order
from ...problem.window import Axis
from ...runtime.device import Device
from ...runtime.steps import Integer
from ..common import arguments
from ..common.arguments import CHANNELS
from ..common.emit import TRITON_TYPES
from ..common.sums import routed
from ..family import PlanBuilder
from .windows import Job, Numbers, Slide


class Way(NamedTuple):
    name: str
    build: Callable[[PlanBuilder], None]


def image(problem: PoolProblem) -> Strided:
    """The larger tensor, whose memory the lanes follow."""
    if not problem.pooling.backward:
        return problem.source.tensor
    return next((result.tensor for result in problem.results if not result.summed), problem.source.tensor)


def channels_last(problem: PoolProblem) -> bool:
    return image(problem).strides[CHANNELS] == 1


def slide(problem: PoolProblem, axis: Axis, constant: bool) -> Slide:
    """With `constant`, the window is compiled in."""
    taps, stride, dilation, left = (
        tl.constexpr(value) if constant else value for value in (axis.filter, axis.stride, axis.dilation, axis.left)
    )
    dilation = tl.constexpr(1) if axis.dilation == 1 else dilation
    sizes = Integer(axis.input), Integer(axis.output)
    return Slide(*sizes, taps, stride, dilation, left, *problem.counted(axis), tl.constexpr(problem.adaptive))


def _numbers(indices: Indices, device: Device, vector_axis: int | None) -> Numbers:
    tensor, numbering = indices
    values = (numbering.offset, numbering.largest, *numbering.per_window, *numbering.per_tap)
    wide = max(map(abs, values)) >= 2**31
    return Numbers(
        arguments.view(tensor, device, vector_axis),
        None if numbering.mode == "window" else Integer(numbering.offset, wide=wide),
        tuple(Integer(step, wide=wide) if step else None for step in numbering.per_window),
        tuple(Integer(step, wide=wide) for step in numbering.per_tap),
        tl.constexpr(no_winner(tensor.dtype)),
    )


@contextmanager
def job(
    builder: PlanBuilder, problem: PoolProblem, window: Sequence[Slide], counts: Sequence[int], vector_axis: int | None
) -> Iterator[Job]:
    """For a kernel launched inside the block. `counts` are of lanes along each axis."""
    device, pooling, lanes = builder.device, problem.pooling, math.prod(counts)
    order, wide = memory_order(image(problem).strides), lanes > 2**30
    others = vector_axis if vector_axis == CHANNELS or pooling.backward else None
    lowest = -math.inf if problem.dtype.is_floating_point else torch.iinfo(problem.dtype).min
    constants = (
        pooling.maximum,
        pooling.backward,
        problem.propagate_nan,
        problem.dtype not in dtypes.HALF,  # rounding to 16 bits hides a reciprocal's error
        TRITON_TYPES[problem.accumulator],
        lowest if pooling.maximum and not pooling.backward else 0,
        device.overlaps_launches,
    )
    with routed(builder, problem.sizes, problem.results, vector_axis=others) as targets:
        yield Job(
            arguments.factor_hook(problem.source, device, vector_axis),
            arguments.epilogue_hook(problem.epilogue, device, others),
            targets,
            tuple(_numbers(indices, device, others) for indices in problem.indices),
            tuple(window),
            None if pooling.maximum or problem.divisor is None else Integer(problem.divisor),
            Integer(lanes, wide=wide),
            tuple(arguments.divisor(counts[axis], wide) for axis in order),
            tuple(tl.constexpr(order.index(axis)) for axis in range(len(order))),
            *map(tl.constexpr, constants),
        )
