"""The operations that an expression is made of: each in Triton, in PyTorch, and its derivative."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..problem.expression import Expression
from .terms import Term, apply, sign, where


class Primitive(NamedTuple):
    triton: str  # a template; `emit` says which modules are in scope
    torch: Callable[..., torch.Tensor]
    # (gradient, result, *arguments) -> a gradient or None for each argument. None if it is flat.
    pull_back: Callable[..., Sequence[Term | None]] | None = None


def _unary(name: str, slope: Callable[[Term, Term], Term], triton: str = "") -> tuple[str, Primitive]:
    """`slope` takes the argument and the result."""
    template = triton or f"libdevice.{name}({{0}})"
    return name, Primitive(template, getattr(torch, name), lambda g, y, x: (g * slope(x, y),))


def split_ties(g: Term, loses: Term, ties: Term) -> Term:
    return where(loses, 0, where(ties, g * 0.5, g))


def pull_back_maximum(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return split_ties(g, a < b, a.equals(b)), split_ties(g, a > b, a.equals(b))


def pull_back_minimum(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return pull_back_maximum(g, y, b, a)


def _pull_back_atan2(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    square = a * a + b * b
    inverse = where(square.equals(0), 0, 1 / square)
    return g * b * inverse, -g * a * inverse


def _pull_back_pow(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    by_base = where(b.equals(0), 0, g * b * apply("pow", a, b - 1))
    return by_base, g * where(a.equals(0) & (b >= 0), 0, y * apply("log", a))


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("{0} + {1}", torch.add, lambda g, y, a, b: (g, g)),
    "sub": Primitive("{0} - {1}", torch.sub, lambda g, y, a, b: (g, -g)),
    "mul": Primitive("{0} * {1}", torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Primitive("maths.divide({0}, {1})", torch.div, lambda g, y, a, b: (g / b, -g * (y / b))),
    "quotient": Primitive("{0} // {1}", functools.partial(torch.div, rounding_mode="trunc")),
    "fmod": Primitive("maths.fmod({0}, {1})", torch.fmod, lambda g, y, a, b: (g, -g * apply("trunc", a / b))),
    "pow": Primitive("libdevice.pow({0}, {1})", torch.pow, _pull_back_pow),
    "atan2": Primitive("libdevice.atan2({0}, {1})", torch.atan2, _pull_back_atan2),
    "hypot": Primitive("libdevice.hypot({0}, {1})", torch.hypot, lambda g, y, a, b: (g * (a / y), g * (b / y))),
    "copysign": Primitive(
        "libdevice.copysign({0}, {1})", torch.copysign, lambda g, y, a, b: (g * where(a.equals(0), 0, y / a), None)
    ),
    "maximum": Primitive("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", torch.maximum, pull_back_maximum),
    "minimum": Primitive("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", torch.minimum, pull_back_minimum),
    "relu": Primitive("maths.relu({0})", torch.relu, lambda g, y, x: (where(x <= 0, 0, g),)),
    "where": Primitive(
        "tl.where({0}, {1}, {2})", torch.where, lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))
    ),
    "lt": Primitive("{0} < {1}", torch.lt),
    "le": Primitive("{0} <= {1}", torch.le),
    "eq": Primitive("{0} == {1}", torch.eq),
    "ne": Primitive("{0} != {1}", torch.ne),
    "and": Primitive("{0} & {1}", torch.bitwise_and),
    "or": Primitive("{0} | {1}", torch.bitwise_or),
    "xor": Primitive("{0} ^ {1}", torch.bitwise_xor),
    "not": Primitive("~{0}", torch.bitwise_not),
    "shift_left": Primitive("{0} << {1}", torch.bitwise_left_shift),
    "shift_right": Primitive("{0} >> {1}", torch.bitwise_right_shift),
    "detach": Primitive("{0}", torch.detach),
    "composite": Primitive("{0}", lambda value, *operands: value),  # see `composites`
    "floor": Primitive("tl.floor({0})", torch.floor),
    "ceil": Primitive("tl.ceil({0})", torch.ceil),
    "trunc": Primitive("libdevice.trunc({0})", torch.trunc),
    "round": Primitive("formats.round_half_even({0})", torch.round),
} | dict(
    [
        _unary("abs", lambda x, y: sign(x), "tl.abs({0})"),
        _unary("exp", lambda x, y: y, "tl.exp({0})"),
        _unary("exp2", lambda x, y: y * math.log(2)),
        _unary("expm1", lambda x, y: y + 1),
        _unary("log", lambda x, y: 1 / x),
        _unary("log2", lambda x, y: 1 / (x * math.log(2))),
        _unary("log10", lambda x, y: 1 / (x * math.log(10))),
        _unary("log1p", lambda x, y: 1 / (x + 1)),
        _unary("sqrt", lambda x, y: 0.5 / y, "maths.sqrt({0})"),
        _unary("rsqrt", lambda x, y: y * y * y * -0.5, "tl.rsqrt({0})"),
        _unary("sigmoid", lambda x, y: y * (1 - y), "maths.sigmoid({0})"),
        _unary("erf", lambda x, y: apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)), "tl.erf({0})"),
        _unary("erfc", lambda x, y: apply("exp", -(x * x)) * (-2 / math.sqrt(math.pi))),
        _unary("sin", lambda x, y: apply("cos", x)),
        _unary("cos", lambda x, y: -apply("sin", x)),
        _unary("tan", lambda x, y: 1 + y * y),
        _unary("asin", lambda x, y: apply("rsqrt", 1 - x * x)),
        _unary("acos", lambda x, y: -apply("rsqrt", 1 - x * x)),
        _unary("atan", lambda x, y: 1 / (1 + x * x)),
        _unary("sinh", lambda x, y: apply("cosh", x)),
        _unary("cosh", lambda x, y: apply("sinh", x)),
        _unary("tanh", lambda x, y: 1 - y * y),
        _unary("asinh", lambda x, y: apply("rsqrt", x * x + 1)),
        _unary("acosh", lambda x, y: apply("rsqrt", x * x - 1)),
        _unary("atanh", lambda x, y: 1 / (1 - x * x)),
    ]
)


def evaluate(expression: Expression, inputs: Sequence[torch.Tensor], scalars: Sequence[Any]) -> list[torch.Tensor]:
    """Run an expression with PyTorch, on CPU tensors or on the tracer's stand-ins for them."""
    values: list[torch.Tensor] = []
    for op, dtype, args, detail in expression.nodes:
        if op == "input":
            value = inputs[detail].to(dtype)
        elif op in ("scalar", "literal"):
            value = torch.tensor(scalars[detail] if op == "scalar" else detail, dtype=dtype, device="cpu")
        elif op in ("cast", "round_to"):
            value = values[args[0]].to(detail or dtype).to(dtype)
        else:
            value = PRIMITIVES[op].torch(*(values[arg] for arg in args))
        values.append(value)
    return [values[output] for output in expression.outputs]
