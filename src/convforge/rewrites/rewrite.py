"""What a rewrite hands to planning, and the parts that rewrites share."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from ..kernels import cost
from ..kernels.common.arguments import CHANNELS, channels_last
from ..kernels.common.staging import copy_into, copying
from ..kernels.family import PlanBuilder, cdiv
from ..problem.conv import ConvProblem, Operand
from ..problem.expression import ElementwiseProblem, Expression, Fused, Result
from ..problem.strided import VECTOR_BYTES, Strided
from ..problem.window import Axis
from ..runtime.device import Device


@dataclass(frozen=True)
class Rewrite:
    """`around` adds the passes before the inner problem, yields that, and then adds the passes after it."""

    name: str  # of its candidates, with {} for their names on the inner problem
    around: Callable[[PlanBuilder], AbstractContextManager[ConvProblem]]
    scale: float = 1  # window positions of the inner problem, for one of the given
    rate: float = 0  # seconds of the passes, for one window position
    seconds: float = 0  # of the passes, at any size
    by_size: bool = False  # whether it suits only some sizes of a layer, so that the size must choose it


def pass_seconds(moved_bytes: float, device: Device) -> float:
    return cost.shared_seconds(cost.Work(memory=moved_bytes), cost.PERMUTING, device)


def lies_dense(tensor: Strided, pitch: int) -> bool:
    """Whether it is channels-last, with `pitch` of them, and has no gaps along its last axis."""
    return tensor.sizes[CHANNELS] == pitch == tensor.strides[-1] and tensor.contiguous_along(CHANNELS)


def dense_copy(builder: PlanBuilder, operand: Operand, pitch: int, borders: dict[int, Axis], unit: int = 1) -> Strided:
    """One that does. Each line along the last axis starts on a vector, and has room for whole `unit`s of pixels."""
    source = operand.tensor
    if pitch > source.sizes[CHANNELS]:
        borders = borders | {CHANNELS: Axis(source.sizes[CHANNELS], pitch, 1)}
    *outer, length = (borders[i].reach if i in borders else size for i, size in enumerate(source.sizes))
    unit = math.lcm(unit, VECTOR_BYTES // math.gcd(VECTOR_BYTES, pitch * source.dtype.itemsize))
    room = builder.scratch(source.dtype, (*outer, cdiv(length, unit) * unit), channels_last(len(source.sizes)))
    copy_into(builder, operand, copy := replace(room, sizes=(*outer, length)), borders, CHANNELS if pitch > 1 else -1)
    return copy


def rows(tensor: Strided, pixels: int) -> Strided:
    """A dense tensor with so many neighbours along its last axis as one. A line's last row may need more room."""
    width = pixels * tensor.sizes[CHANNELS]
    sizes = (*tensor.sizes[:CHANNELS], width, *tensor.sizes[3:-1], cdiv(tensor.sizes[-1], pixels))
    return replace(tensor, sizes=sizes, strides=(*tensor.strides[:CHANNELS], 1, *tensor.strides[3:-1], width))


def lies_in_rows(tensor: Strided, pixels: int) -> bool:
    """Whether its `rows` are whole, and start on a vector."""
    whole = lies_dense(tensor, tensor.sizes[CHANNELS]) and tensor.sizes[-1] % pixels == 0
    return whole and rows(tensor, pixels).vector_bytes(CHANNELS) == VECTOR_BYTES


def in_rows(axis: Axis, n: int) -> Axis:
    """The axis with n results as one, and the n strides of input under them likewise."""
    row = n * axis.stride
    left = cdiv(axis.left, row)
    taps = cdiv(left * row - axis.left + row - axis.stride + axis.span, row)
    return Axis(cdiv(axis.input, row), axis.output // n, taps, left=left)


def is_plain(problem: ConvProblem) -> bool:
    """Whether the sum is the result."""
    return problem.epilogue.expression.is_identity and not problem.results[0].summed


def sum_type(problem: ConvProblem) -> torch.dtype:
    """In which the inner problem hands its sum on: it must be rounded only once."""
    return problem.written[0].dtype if is_plain(problem) else problem.accumulator


def summing_into(problem: ConvProblem, total: Strided) -> ConvProblem:
    """The problem without its epilogue."""
    unchanged = Fused(Expression.identity(problem.accumulator))
    return replace(problem, sizes=total.sizes, epilogue=unchanged, results=(Result(total),))


def seen_as(
    problem: ConvProblem, view: Callable[[Strided], Strided], axes: Sequence[Sequence[int]] | None = None
) -> ConvProblem:
    """The problem with a `view` of all that has the sum's axes. Each of those becomes the `axes` listed for it."""

    def result(old: Result) -> Result:
        summed = old.summed if axes is None else tuple(sorted({new for axis in old.summed for new in axes[axis]}))
        return replace(old, tensor=view(old.tensor), summed=summed)

    sizes = view(replace(problem.written[0], sizes=problem.sizes)).sizes
    return replace(
        problem, sizes=sizes, epilogue=problem.epilogue.mapped(view), results=tuple(map(result, problem.results))
    )


def finishing(problem: ConvProblem, *parts: Strided) -> ElementwiseProblem:
    """The pass that adds the parts of the problem's sum, and runs its epilogue."""
    if is_plain(problem) and len(parts) == 1:
        return copying(Operand(parts[0]), problem.written[0])
    epilogue = problem.epilogue
    expression = epilogue.expression.of_sum(len(parts), problem.accumulator)
    function = Fused(expression, (*parts, *epilogue.operands), epilogue.scalars)
    return ElementwiseProblem(problem.sizes, function, problem.results)
