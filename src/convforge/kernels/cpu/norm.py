"""Normalization through ATen."""

from collections.abc import Sequence
from typing import Any

import torch

from ...problem.norm import NormProblem
from ...problem.strided import Strided
from .fused import apply, store, tensor_of


class _Norm:
    def __init__(self, problem: NormProblem, arguments: Sequence[Any]) -> None:
        self.problem, self.arguments = problem, arguments
        self.images = (1, *range(3, len(problem.sizes)))

    def view(self, vector: Strided, summed: Sequence[int]) -> torch.Tensor:
        whole = tensor_of(self.arguments, self.problem.spread(vector, summed))
        return whole[tuple(slice(1 if axis in summed else None) for axis in range(whole.dim()))]

    def read(self, vector: Strided | None, absent: float = 0, summed: Sequence[int] | None = None) -> torch.Tensor:
        found = torch.tensor(absent) if vector is None else self.view(vector, self.images if summed is None else summed)
        return found.to(self.problem.accumulator)

    def write(self, vector: Strided | None, value: torch.Tensor, summed: Sequence[int]) -> None:
        if vector is not None:
            self.view(vector, summed).copy_(value)

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        return value.mean(self.problem.summed, keepdim=True)

    def statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        problem, summed = self.problem, self.problem.summed
        if problem.backward and problem.rstd:
            return self.read(problem.mean, 0, summed), self.read(problem.rstd, 1, summed)
        if not problem.measures:
            mean, variance = self.read(problem.running_mean), self.read(problem.running_var)
        elif problem.center:
            variance, mean = torch.var_mean(x, summed, correction=0, keepdim=True)
        else:
            mean, variance = torch.zeros(()), self.mean(x * x)
        if problem.updates:
            share, size = self.arguments[problem.momentum.slot], problem.set_size
            for running, new in ((problem.running_mean, mean), (problem.running_var, variance * size / (size - 1))):
                self.write(running, (1 - share) * self.read(running) + share * new.mean(1, keepdim=True), self.images)
        return mean, (variance + self.arguments[problem.eps.slot]).rsqrt()


def normalize(problem: NormProblem, arguments: Sequence[Any]) -> None:
    norm, x = _Norm(problem, arguments), tensor_of(arguments, problem.x).to(problem.accumulator)
    (mean, rstd), weight = norm.statistics(x), norm.read(problem.weight, 1)
    unit = (x - mean) * rstd
    first, *others = apply(arguments, problem.epilogue, unit * weight + norm.read(problem.bias))
    if problem.backward:
        gradient = first.to(problem.accumulator).expand(problem.sizes)
        for vector, terms in ((problem.dweight, gradient * unit), (problem.dbias, gradient)):
            norm.write(vector, terms.sum(norm.images, keepdim=True), norm.images)
        first = gradient * weight
        if problem.measures:
            first = first - unit * norm.mean(first * unit) - (norm.mean(first) if problem.center else 0)
        first = first * rstd
    else:
        norm.write(problem.mean, mean, problem.summed)
        norm.write(problem.rstd, rstd, problem.summed)
    store(arguments, [first, *others], problem.sizes, problem.results)
