"""The naive family: one lane for each result, and the definition of a convolution as its loop.

It shares no geometry with the tiled kernels, so it is the oracle for problems too large for the
CPU.
"""

import math

import torch
import triton
import triton.language as tl

from ..problem.conv import ConvProblem
from ..problem.geometry import Direction
from ..problem.strided import memory_order
from ..runtime.device import Device
from ..runtime.steps import Integer, Launch
from . import cost
from .common import arguments
from .common.access import Hook, await_inputs, finish, unravel
from .common.emit import TRITON_TYPES
from .common.sums import routed
from .common.terms import Terms, add_terms, loops, terms
from .family import Offer, PlanBuilder, Refusal, cdiv

LANES = 256
_LOOP_CYCLES = 396  # of one turn of a lane's loop, which waits for its loads


@triton.jit
def naive_conv(
    sum: Terms,
    epilogue: Hook,
    targets: tl.tuple,
    size: tl.tensor,
    sizes: tl.tuple,
    digit_of: tl.tuple,
    SUM: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program = tl.program_id(0).to(tl.int64) if sizes[0].magic is None else tl.program_id(0)
    lane = program * LANES + tl.arange(0, LANES)
    digits = unravel(tl.minimum(lane, size - 1), sizes)  # spare lanes repeat the last result
    index = [digits[position] for position in digit_of]
    total = add_terms(sum, tl.zeros([LANES], SUM), index, (True, True, True))
    finish(epilogue, targets, (total.to(ACCUMULATOR),), index, [lane < size for _ in index], index)


def _build(builder: PlanBuilder, problem: ConvProblem) -> None:
    device, size = builder.device, math.prod(problem.sizes)
    wide = size > 2**31 - LANES
    order = memory_order(problem.results[0].tensor.strides)
    # One lane adds a whole batch in sequence, which is too long a chain for fp32.
    long_sum = problem.direction is Direction.BACKWARD_WEIGHT and problem.accumulator == torch.float32
    constants = (
        TRITON_TYPES[torch.float64 if long_sum else problem.accumulator],
        TRITON_TYPES[problem.accumulator],
        LANES,
        device.overlaps_launches,
    )
    with routed(builder, problem.sizes, problem.results, vector_axis=None) as targets:
        args = (
            terms(problem, device),
            arguments.epilogue_hook(problem.epilogue, device, None),
            targets,
            Integer(size, wide=wide),
            tuple(arguments.divisor(problem.sizes[axis], wide) for axis in order),
            tuple(tl.constexpr(order.index(axis)) for axis in range(len(order))),
            *map(tl.constexpr, constants),
        )
        builder.steps.append(Launch("naive", naive_conv, cdiv(size, LANES), args, {"num_warps": 4}))


def offers(problem: ConvProblem, device: Device) -> list[Offer | Refusal]:
    spatial, depth = loops(problem)
    if math.prod(spatial) >= 2**31:
        return [Refusal("naive", "it counts the pixels of an image in 32 bits")]
    read = problem.groups * problem.depth * problem.taps * problem.dtype.itemsize  # no two taps share a load
    rate = cost.shared_seconds(cost.Work(fma=problem.flops_per_pixel / 2, memory=read), cost.NAIVE, device)
    turn = cost.seconds(cost.Work(cycles=_LOOP_CYCLES), cost.NAIVE, device)
    if problem.direction is Direction.BACKWARD_DATA:  # it tries every tap at every input position
        rate *= math.prod(axis.stride for axis in problem.window)
    if problem.direction is Direction.BACKWARD_WEIGHT:  # the sum is not split
        rate = max(rate, turn)
    seconds = max(rate * problem.pixels, math.prod(spatial) * depth * turn)
    return [Offer("naive", lambda builder: _build(builder, problem), seconds, rate)]
