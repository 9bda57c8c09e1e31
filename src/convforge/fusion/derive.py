"""The derivative of a traced function, as another fusion function."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..problem.expression import Expression
from .capture import Fixed
from .composites import COMPOSITES
from .primitives import PRIMITIVES, evaluate
from .terms import Term, linearise


@dataclass(frozen=True, eq=False)
class Derivative:
    """Gradients of some inputs, element by element.

    `reads` says what each of its inputs is: a number below the function's count of inputs is that
    input, and the numbers from there on are the gradients of the function's results.
    """

    expression: Expression
    reads: tuple[int, ...]
    scalars: tuple[int, ...]  # which of the function's
    inputs: tuple[int, ...]  # whose gradients it returns; the others' are zero


@functools.lru_cache(maxsize=1024)
def derive(expression: Expression, count: int, wanted: tuple[int, ...], given: tuple[int, ...]) -> Derivative:
    """For the `wanted` of the `count` inputs, from gradients of the `given` results."""
    terms: list[Term] = []
    for node in expression.nodes:
        terms.append(Term(node.op, node.dtype, tuple(terms[arg] for arg in node.args), node.detail))
    gradients: dict[Term, Term] = {}

    def add(term: Term, gradient: Term | None) -> None:
        if gradient is not None and term.dtype.is_floating_point:
            gradient = gradient.to(term.dtype)
            gradients[term] = gradients[term] + gradient if term in gradients else gradient

    for result in given:
        output = terms[expression.outputs[result]]
        add(output, Term("input", output.dtype, detail=count + result))
    for term in reversed(terms):
        if term in gradients and term.op in ("cast", "round_to"):
            add(term.args[0], gradients[term])
        elif term in gradients and term.op == "composite":
            operands = term.args[1:]
            for arg, gradient in zip(
                operands, COMPOSITES[term.detail].pull_back(gradients[term], *operands), strict=True
            ):
                add(arg, gradient)
        elif term in gradients and term.args and (rule := PRIMITIVES[term.op].pull_back):
            for arg, gradient in zip(term.args, rule(gradients[term], term, *term.args), strict=True):
                add(arg, gradient)
    found = {t.detail: gradients[t] for t in terms if t.op == "input" and t.detail in wanted and t in gradients}
    inputs = sorted(found)
    derivative, reads, scalars = linearise([found[i] for i in inputs])
    return Derivative(derivative, tuple(reads), tuple(scalar.detail for scalar in scalars), tuple(inputs))


@dataclass(frozen=True)
class Replay(Fixed):
    """A derivative as a fusion function of its tensors and then its scalars. It sums each gradient
    over the axes along which that input was broadcast."""

    derivative: Derivative
    outputs: tuple[tuple[int, tuple[int, ...]], ...]  # which, and the axes to sum
    shape: tuple[int, ...]

    def __call__(self, *operands: Any) -> Sequence[torch.Tensor]:
        count = len(self.derivative.reads)
        values = evaluate(self.derivative.expression, operands[:count], operands[count:])
        whole = [(values[output].expand(self.shape), axes) for output, axes in self.outputs]
        return [value.sum(axes, keepdim=True) if axes else value for value, axes in whole]
