"""ATen's element-wise operations, written in primitives.

A rule takes the operation's arguments in ATen's order, already in the type that it computes in. The
derivative of most follows from their spelling. Where that would depart from PyTorch's, the rule is in `composites`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..problem import dtypes
from . import composites
from .composites import divide
from .primitives import PRIMITIVES
from .terms import Like, Term, apply, literal, sign, where

# These compute in their arguments' common type, and not in their result's.
PREDICATES: dict[str, Callable[..., Term]] = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: a.differs(b),
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: abs(_real(x)).equals(math.inf),
    "isposinf": lambda x: _real(x).equals(math.inf),
    "isneginf": lambda x: _real(x).equals(-math.inf),
    "signbit": lambda x: apply("copysign", 1, _real(x)) < 0,
    "logical_not": lambda x: ~x,
    "logical_and": lambda a, b: a.differs(0) & b.differs(0),
    "logical_or": lambda a, b: a.differs(0) | b.differs(0),
    "logical_xor": lambda a, b: a.differs(0) ^ b.differs(0),
}


def convert(term: Term, dtype: torch.dtype) -> Term:
    """PyTorch's cast. A narrow float is rounded, and carried on as fp32."""
    if term.dtype.is_floating_point and dtype in (torch.int8, torch.uint8, torch.int16):
        term = term.to(torch.int32)
    term = term.to(dtypes.widened(dtype))
    if dtype == term.dtype:
        return term
    term = Term("round_to", term.dtype, (term,), dtype)
    if dtype in dtypes.FP8:  # PyTorch's releases differ in whether e4m3 saturates
        beyond = torch.tensor(math.inf, device="cpu").to(dtype).item()
        term = where(abs(term) > torch.finfo(dtype).max, apply("copysign", beyond, term), term)
    return term


def _real(x: Term) -> Term:
    return x if x.dtype.is_floating_point else x.to(torch.float32)


def _scaled(x: Term, alpha: Term | None) -> Term:
    return x if alpha is None else x * alpha


def _whole(op: str, x: Term, decimals: int = 0) -> Term:
    if not x.dtype.is_floating_point:
        return x
    power = 10.0 ** abs(decimals)
    return apply(op, x * power) / power if decimals > 0 else apply(op, x / power) * power if decimals else apply(op, x)


def _power(base: Term, exponent: Term) -> Term:
    """An exponent that is a literal is known not to change."""
    power = exponent.detail if exponent.op == "literal" else None
    if power in (range(1, 5) if base.dtype.is_floating_point else range(1, 64)):
        return functools.reduce(Term.__mul__, [base] * int(power or 0))
    if not base.dtype.is_floating_point:
        raise ValueError("pow of an integer cannot be fused unless its exponent is a constant from 1 to 63")
    return composites.RULES["pow.Tensor_Scalar"](base, exponent)


def _tensor_power(base: Term, exponent: Term) -> Term:
    return apply("pow", base, exponent) if base.dtype.is_floating_point else _power(base, exponent)


def _hardtanh(x: Term, low: Like, high: Like) -> Term:
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Term, alpha: Term, scale: Like, input_scale: Term) -> Term:
    return where(x > 0, x, apply("expm1", where(x > 0, 0, x) * input_scale) * alpha) * scale


def _softplus(x: Term, threshold: Like) -> Term:
    return where(x > threshold, x, apply("log1p", apply("exp", where(x > threshold, 0, x))))


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def _rrelu(x: Term, noise: Term, lower: Term, upper: Term, training: bool, generator: Any) -> Term:
    if training:
        raise ValueError("rrelu cannot be fused in training, where it draws random numbers")
    return composites.RULES["leaky_relu"](x, (lower + upper) * 0.5)


def _nan_to_num(x: Term, nan: Term | None, posinf: Term | None, neginf: Term | None) -> Term:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    finite = where(x.equals(math.inf), posinf or largest, where(x.equals(-math.inf), neginf or -largest, x))
    return where(x.differs(x), nan or 0, finite)


def _sinc(x: Term) -> Term:
    angle = where(x.equals(0), 1, x) * math.pi
    return where(x.equals(0), 1, apply("sin", angle) / angle)


_RENAMED = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not"}
_RENAMED |= {"bitwise_left_shift": "shift_left", "bitwise_right_shift": "shift_right"}
_RENAMED |= {"__lshift__": "shift_left", "__rshift__": "shift_right"}

RULES: dict[str, Callable[..., Term]] = {
    **{name: functools.partial(apply, _RENAMED.get(name, name)) for name in (*PRIMITIVES, *_RENAMED)},
    **{name: functools.partial(_whole, name) for name in ("floor", "ceil", "trunc", "round")},
    **PREDICATES,
    **composites.RULES,
    "add": lambda a, b, alpha: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha: b - _scaled(a, alpha),
    "neg": lambda x: -x,
    "div": divide,
    "floor_divide": lambda a, b: divide(a, b, "floor"),
    "reciprocal": lambda x: 1 / x,
    "pow": _tensor_power,
    "pow.Tensor_Scalar": _power,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * (a / b),
    "sign": sign,
    "sgn": sign,
    "frac": lambda x: x - apply("trunc", x),
    "heaviside": lambda x, at_zero: where(x.equals(0), at_zero, (x > 0).to(x.dtype)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "sinc": _sinc,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "hardtanh": _hardtanh,
    "hardswish": lambda x: x * (_hardtanh(x + 3, 0, 6) * (1 / 6)),
    "hardshrink": lambda x, limit: where(abs(x) <= limit, 0, x),
    "softshrink": lambda x, limit: where(abs(x) <= limit, 0, where(x > 0, x - limit, x + limit)),
    "rrelu_with_noise": _rrelu,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "softplus": lambda x, beta, threshold: _softplus(x * beta, threshold) / beta,
    "mish": lambda x: x * apply("tanh", _softplus(x, 40)),
    "silu": lambda x: x * apply("sigmoid", x),
    "gelu": _gelu,
    "log_sigmoid_forward": lambda x: apply("minimum", x, 0) - apply("log1p", apply("exp", -abs(x))),
    "clone": lambda x, memory_format: x,
    "fill": lambda x, value: value,
    "zero": lambda x: literal(0, x.dtype),
    "copy": lambda x, source, non_blocking: source,
}
