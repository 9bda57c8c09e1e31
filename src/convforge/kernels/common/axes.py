"""Rewrite an element-wise problem over as few axes as its strides allow."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...problem.expression import ElementwiseProblem, Result
from ...problem.strided import Strided


def mergeable(problem: ElementwiseProblem, order: Sequence[int], fixed: Collection[int] = ()) -> list[list[int]]:
    """Runs of neighbours in `order` that every tensor walks as one axis. Axes of length 1 are dropped."""
    tensors = [*problem.function.operands, *(result.tensor for result in problem.results)]

    def joins(outer: int, inner: int) -> bool:
        return (
            outer not in fixed
            and inner not in fixed
            and all(t.strides[outer] == t.strides[inner] * problem.sizes[inner] for t in tensors)
            and all((outer in result.summed) == (inner in result.summed) for result in problem.results)
        )

    runs: list[list[int]] = []
    for axis in order:
        if problem.sizes[axis] == 1:
            continue
        if runs and joins(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def regroup(problem: ElementwiseProblem, runs: Sequence[Sequence[int]]) -> ElementwiseProblem:
    """The problem with one axis for each run. An empty run makes an axis of length 1."""

    def lengths(sizes: Sequence[int]) -> tuple[int, ...]:
        merged = [1] * len(runs)
        for i, run in enumerate(runs):
            for axis in run:
                merged[i] *= sizes[axis]
        return tuple(merged)

    def tensor(old: Strided) -> Strided:
        return replace(old, sizes=lengths(old.sizes), strides=tuple(old.strides[run[-1]] if run else 0 for run in runs))

    def result(old: Result) -> Result:
        summed = tuple(i for i, run in enumerate(runs) if run and run[0] in old.summed)
        return replace(old, tensor=tensor(old.tensor), summed=summed)

    function = replace(problem.function, operands=tuple(map(tensor, problem.function.operands)))
    return ElementwiseProblem(lengths(problem.sizes), function, tuple(map(result, problem.results)))
