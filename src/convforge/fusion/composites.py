"""Operations of several primitives that have a derivative of their own: PyTorch's, at ties, poles and NaN too.

A "composite" term passes its first argument on, and sends the gradient to the others, which are the operands.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .primitives import pull_back_maximum, pull_back_minimum, split_ties
from .terms import Term, apply, literal, where


class Composite(NamedTuple):
    value: Callable[..., Term]
    pull_back: Callable[..., Sequence[Term | None]]  # (gradient, *operands) -> a gradient or None for each operand


def _tie_share(op: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """The derivative of `op` at zero. The first call, and so this import, may come from inside a tracer."""
    with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableTorchDispatch():
        x = torch.zeros((), device="cpu", requires_grad=True)
        backward: Any = op(x).grad_fn
        found = backward(torch.ones_like(x))
        return float(found[0] if isinstance(found, tuple) else found)


# At a tie, PyTorch 2.11 gives x the whole gradient. 2.14 gives it none against a number, and half against a tensor.
_CLAMP_PASSES_TIES = _tie_share(lambda x: x.clamp_min(0)) == 1
_FMAX_PASSES_TIES = _tie_share(lambda x: x.fmax(x.detach())) == 1


def _wrong_side(rest: Term, divisor: Term) -> Term:
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    exact = not a.dtype.is_floating_point
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return apply("quotient", a, b) if exact else apply("trunc", a / b)
    rest = apply("fmod", a, b)
    below = _wrong_side(rest, b).to(a.dtype)
    if exact:
        return apply("quotient", a, b) - below
    quotient = apply("round", (a - rest) / b - below)
    return apply("detach", where(b.equals(0), a / b, where(quotient.equals(0), apply("copysign", 0, a / b), quotient)))


def _remainder(a: Term, b: Term) -> Term:
    rest = apply("fmod", a, b)
    return where(_wrong_side(rest, b), rest + b, rest)


def _power(base: Term, number: Term) -> Term:
    """PyTorch takes roots for the two halves, and those differ from `pow` at minus zero and minus infinity."""
    roots = {0.5: apply("sqrt", base), -0.5: apply("rsqrt", base), -1: 1 / base}
    power = apply("pow", base, number)
    if number.op == "literal":
        return roots.get(number.detail, power)
    return where(number.equals(0.5), roots[0.5], where(number.equals(-0.5), roots[-0.5], power))


def _pull_back_power(g: Term, base: Term, number: Term) -> tuple[Term, None]:
    less = literal(number.detail - 1, base.dtype) if number.op == "literal" else number - 1
    return where(number.equals(0), 0, g * (number * _power(base, less))), None


def _clamp(x: Term, low: Term, high: Term) -> Term:
    return apply("minimum", apply("maximum", x, low), high)


def _above(a: Term, b: Term) -> Term:
    """Where a clamp against a number lets the gradient through."""
    return a >= b if _CLAMP_PASSES_TIES else a > b


def _pull_back_clamp_min(g: Term, x: Term, low: Term) -> Sequence[Term]:
    return (where(x >= low, g, 0), where(x < low, g, 0)) if _CLAMP_PASSES_TIES else pull_back_maximum(g, g, x, low)


def _pull_back_clamp_max(g: Term, x: Term, high: Term) -> Sequence[Term]:
    return (where(x <= high, g, 0), where(x > high, g, 0)) if _CLAMP_PASSES_TIES else pull_back_minimum(g, g, x, high)


def _pull_back_clamp(g: Term, x: Term, low: Term, high: Term) -> Sequence[Term]:
    crossed, apart = high < low, low < high
    if _CLAMP_PASSES_TIES:
        return where((x >= low) & (x <= high), g, 0), where((x < low) & apart, g, 0), where((x > high) | crossed, g, 0)
    on_low, on_high = x.equals(low) & apart, x.equals(high) & apart
    return (
        split_ties(g, (x < low) | (x > high), on_low | on_high),
        split_ties(g, ~((x < low) & (low <= high) | on_low), on_low),
        split_ties(g, ~((x > high) & (low <= high) | crossed | on_high), on_high),
    )


def _ignoring_nan(first_wins: Callable[[Term, Term], Term], split: Callable[..., Sequence[Term]]) -> Composite:
    def pull_back(g: Term, a: Term, b: Term) -> Sequence[Term]:
        first = first_wins(a, b) | b.differs(b)
        return (where(first, g, 0), where(first, 0, g)) if _FMAX_PASSES_TIES else split(g, g, a, b)

    return Composite(lambda a, b: where(first_wins(a, b) | b.differs(b), a, b), pull_back)


def _logit(x: Term, eps: Term | None = None) -> Term:
    x = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return apply("log", x / (1 - x))


def _pull_back_logit(g: Term, x: Term, eps: Term | None = None) -> Sequence[Term | None]:
    slope = g / (x * (1 - x))
    if eps is None:
        return (where((x < 0) | (x > 1), math.nan, where(x.equals(0), g * math.inf, slope)),)
    return where((x < eps) | (x > 1 - eps), 0, slope), None


def _xlogy(a: Term, b: Term) -> Term:
    return where(a.equals(0) & b.equals(b), 0, a * apply("log", b))


_LEAKY = Composite(
    lambda x, slope: where(x > 0, x, x * slope),
    lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
)

# By ATen's name, with the overload where that matters.
COMPOSITES = {
    "remainder": Composite(_remainder, lambda g, a, b: (g, -g * divide(a, b, "floor"))),
    "pow.Tensor_Scalar": Composite(_power, _pull_back_power),
    "clamp_min": Composite(functools.partial(apply, "maximum"), lambda g, x, low: (where(_above(x, low), g, 0), None)),
    "clamp_max": Composite(functools.partial(apply, "minimum"), lambda g, x, top: (where(_above(top, x), g, 0), None)),
    "clamp": Composite(_clamp, lambda g, x, low, high: (where(_above(x, low) & _above(high, x), g, 0), None, None)),
    "clamp_min.Tensor": Composite(functools.partial(apply, "maximum"), _pull_back_clamp_min),
    "clamp_max.Tensor": Composite(functools.partial(apply, "minimum"), _pull_back_clamp_max),
    "clamp.Tensor": Composite(_clamp, _pull_back_clamp),
    "fmax": _ignoring_nan(lambda a, b: a >= b, pull_back_maximum),
    "fmin": _ignoring_nan(lambda a, b: a <= b, pull_back_minimum),
    "lerp": Composite(
        lambda a, b, weight: where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight)),
        lambda g, a, b, weight: (g * (1 - weight), g * weight, g * (b - a)),
    ),
    "logit": Composite(_logit, _pull_back_logit),
    "logaddexp": Composite(
        lambda a, b: apply("maximum", a, b) + apply("log1p", apply("exp", -abs(where(a.equals(b), 0, a - b)))),
        lambda g, a, b: (g * apply("sigmoid", a - b), g * apply("sigmoid", b - a)),
    ),
    "xlogy": Composite(_xlogy, lambda g, a, b: (where(a.equals(0) & (b <= 0), 0, _xlogy(g, b)), g * a / b)),
    "hardsigmoid": Composite(
        lambda x: _clamp(x + 3, literal(0, x.dtype), literal(6, x.dtype)) * (1 / 6),
        lambda g, x: (where((x > -3) & (x < 3), g * (1 / 6), 0),),
    ),
    "leaky_relu": _LEAKY,
    "_prelu_kernel": _LEAKY,
}


def _applied(name: str, *args: Term | None) -> Term:
    operands = [arg for arg in args if arg is not None]
    value = COMPOSITES[name].value(*operands)
    return Term("composite", value.dtype, (value, *operands), name)


def _clamped(overload: str, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    name = "clamp_max" if low is None else "clamp_min" if high is None else "clamp"
    return _applied(name + overload, x, low, high)


RULES: dict[str, Callable[..., Term]] = {name: functools.partial(_applied, name) for name in COMPOSITES}
RULES |= {f"clamp{overload}": functools.partial(_clamped, overload) for overload in ("", ".Tensor")}
