"""How tiles cover a norm: which axes lie along their sides, and which a program walks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...problem.expression import ElementwiseProblem, Result
from ...problem.norm import NormProblem
from ...problem.strided import WORKSPACE, Strided, memory_order
from ..common import axes
from ..common.elementwise import block_width
from ..family import cdiv, next_power_of_2

AREA = 2048  # elements of a tile: a vector of half precision for each thread of eight warps
_SHORT = 256  # a run that is read whole, since its pieces would share sectors
_KEPT_COLUMNS = 64  # more would leave few blocks of lines, and so many partial sums
_GRADIENT_COLUMNS = 128  # where each tile writes its channels' gradients, and so should have many pixels
_CHANNEL_STEPS = 4  # over a pixel's channels. Narrow tiles add more in each thread, and less between threads


@dataclass(frozen=True)
class NormTiling:
    """Its tensors have as few axes as their strides allow, and the tile's rows and columns are the last two."""

    # Its operands are x, the weight, the bias and the epilogue's. Its results are the call's, then any gradients of
    # the bias and the weight, and last one that numbers the lines.
    merged: ElementwiseProblem
    rows: int
    columns: int
    has_gradients: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.merged.sizes

    @property
    def lines(self) -> Result:
        return self.merged.results[-1]

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Of tiles along each axis."""
        return (*self.sizes[:-2], cdiv(self.sizes[-2], self.rows), cdiv(self.sizes[-1], self.columns))

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis not in self.lines.summed]

    @property
    def walked(self) -> tuple[int, ...]:
        return self.lines.summed

    @property
    def keeps_columns(self) -> bool:
        """Whether each is a line of its own, as in channels-last batch norm."""
        return len(self.sizes) - 1 not in self.lines.summed

    @property
    def steady(self) -> bool:
        """Whether all the steps of a program have the same channels."""
        vectors = (*self.merged.function.operands[1:3], self.merged.results[-2].tensor)[: 2 + self.has_gradients]
        return not any(each.strides[axis] for each in vectors for axis in self.walked if self.counts[axis] > 1)

    @property
    def blocks(self) -> int:
        return math.prod(self.counts[axis] for axis in self.kept)

    @property
    def steps(self) -> int:
        return math.prod(self.counts[axis] for axis in self.lines.summed)


def _summing(tensor: Strided, summed: Sequence[int]) -> Result:
    sizes = tuple(1 if axis in summed else size for axis, size in enumerate(tensor.sizes))
    return Result(replace(tensor, sizes=sizes), tuple(summed))


def _gathered(problem: NormProblem, summed: Sequence[int], gradients: Sequence[Strided]) -> ElementwiseProblem:
    """Every tensor that a tile touches, so that their axes merge together."""
    counting = Strided(WORKSPACE, problem.accumulator, (2,), (1,))  # stands in for a vector that is absent
    affine = (problem.spread(each or counting) for each in (problem.weight, problem.bias))
    function = replace(problem.epilogue, operands=(problem.x, *affine, *problem.epilogue.operands))
    numbering = problem.spread(counting, summed)
    sums = (_summing(problem.spread(each), (1, *range(3, len(problem.sizes)))) for each in gradients)
    return ElementwiseProblem(problem.sizes, function, (*problem.results, *sums, _summing(numbering, summed)))


def tiling_for(problem: NormProblem, summed: Sequence[int], gradients: Sequence[Strided]) -> NormTiling:
    """For lines that span `summed`. `gradients` are vectors of the channels that the second loop sums into."""
    whole = _gathered(problem, summed, gradients)
    *others, last = axes.mergeable(whole, memory_order(problem.x.strides)) or [[]]

    def length(run: list[int]) -> int:
        return math.prod(problem.sizes[axis] for axis in run)

    spanned = [run for run in others if run[0] in summed]
    if last and last[0] in summed:
        most = _GRADIENT_COLUMNS if gradients and 2 in last else AREA
        if 0 in summed:
            most = min(most, max(next_power_of_2(cdiv(length(last), _CHANNEL_STEPS)), 32))
        columns = block_width(next_power_of_2(length(last)) if length(last) <= _SHORT else length(last), most)
        fits = [run for run in spanned if length(run) >= AREA // columns]  # rows in the same line keep the blocks many
        side = max(fits or [run for run in others if run not in spanned], key=length, default=[])
    else:
        columns = block_width(length(last), _KEPT_COLUMNS)
        side = max(spanned, key=length, default=[])
    runs = [*(run for run in others if run is not side), side, last]
    merged = axes.regroup(whole, runs)
    if not side:  # a program needs something to walk
        lines = merged.results[-1]
        merged = replace(merged, results=(*merged.results[:-1], replace(lines, summed=(*lines.summed, len(runs) - 2))))
    return NormTiling(merged, min(AREA // columns, next_power_of_2(length(side))), columns, bool(gradients))
