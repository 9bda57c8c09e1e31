"""What a rewrite hands to planning, and the parts that rewrites share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from ..kernels import cost
from ..kernels.common.arguments import CHANNELS
from ..kernels.common.staging import copying
from ..kernels.family import PlanBuilder
from ..problem.conv import ConvProblem, Operand
from ..problem.expression import ElementwiseProblem, Expression, Fused, Result
from ..problem.strided import Strided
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


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of a tensor's axes, with the groups outermost."""
    return (0, 1, *range(3, rank), CHANNELS)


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


def finishing(problem: ConvProblem, total: Strided) -> ElementwiseProblem:
    """The pass that runs the problem's epilogue on its sum."""
    if is_plain(problem):
        return copying(Operand(total), problem.written[0])
    function = replace(problem.epilogue, operands=(total, *problem.epilogue.operands))
    return ElementwiseProblem(total.sizes, function, problem.results)
