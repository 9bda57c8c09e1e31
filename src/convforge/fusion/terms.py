"""Expressions under construction: a graph of terms, written with Python's operators."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ..problem.expression import Expression, Node

Like: TypeAlias = "Term | float"

_PREDICATES = ("lt", "le", "eq", "ne")


def _binary(op: str, reflected: bool = False) -> Callable[["Term", Like], "Term"]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A `Node` that points at its arguments. An input's `detail` is any key, and a scalar's is its value."""

    op: str
    dtype: torch.dtype
    args: tuple["Term", ...] = ()
    detail: Any = None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    equals, differs = _binary("eq"), _binary("ne")

    def __neg__(self) -> "Term":
        # Triton negates by subtracting from zero, which loses the sign of a zero.
        return self * -1 if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def __invert__(self) -> "Term":
        return self.equals(0)

    def to(self, dtype: torch.dtype) -> "Term":
        return self if dtype == self.dtype else Term("cast", dtype, (self,))


def literal(value: float, dtype: torch.dtype) -> Term:
    value = math.nan if value != value else value  # a NaN is equal only to the very same object
    return Term("literal", dtype, detail=float(value) if dtype.is_floating_point else int(value))


def _alike(values: Sequence[Like]) -> tuple[Term, ...]:
    dtype = next(value.dtype for value in values if isinstance(value, Term))
    return tuple(value if isinstance(value, Term) else literal(value, dtype) for value in values)


def apply(op: str, *args: Like) -> Term:
    """A primitive on arguments of one type."""
    terms = _alike(args)
    return Term(op, torch.bool if op in _PREDICATES else terms[0].dtype, terms)


def where(condition: Term, chosen: Like, otherwise: Like) -> Term:
    branches = _alike((chosen, otherwise))
    return Term("where", branches[0].dtype, (condition, *branches))


def sign(x: Term) -> Term:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def ordered(outputs: Iterable[Term]) -> list[Term]:
    """Every term that the outputs need, each after its arguments."""
    done: dict[Term, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def map_inputs(output: Term, change: Callable[[Any], Any]) -> Term:
    """The same function of other inputs."""
    copies: dict[Term, Term] = {}
    for term in ordered([output]):
        if term.op == "input":
            copies[term] = Term("input", term.dtype, detail=change(term.detail))
        else:
            args = tuple(copies[arg] for arg in term.args)
            copies[term] = Term(term.op, term.dtype, args, term.detail) if args else term
    return copies[output]


def linearise(outputs: Sequence[Term], first: Sequence[Any] = ()) -> tuple[Expression, list[Any], list[Term]]:
    """The expression, the keys of its inputs (beginning with `first`, used or not), and its scalars."""
    inputs = {key: i for i, key in enumerate(first)}
    scalars: list[Term] = []
    nodes: dict[Node, int] = {}
    numbers: dict[Term, int] = {}
    for term in ordered(outputs):
        detail = term.detail
        if term.op == "input":
            detail = inputs.setdefault(detail, len(inputs))
        elif term.op == "scalar":  # never merged: two that are equal today may differ tomorrow
            detail = len(scalars)
            scalars.append(term)
        node = Node(term.op, term.dtype, tuple(numbers[arg] for arg in term.args), detail)
        numbers[term] = nodes.setdefault(node, len(nodes))
    return Expression(tuple(nodes), tuple(numbers[term] for term in outputs)), list(inputs), scalars
