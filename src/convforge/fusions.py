"""Composable Kernel's element-wise operations, as fusions. Each function returns what `fuse` does.

An operand with one axis holds a value for each channel. `axis` says which axis of the value that is:
1 in PyTorch's order, -1 under layouts that end in the channels. Other operands broadcast as usual.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from .fusion.binding import Fusion, as_fusion, as_tensor, fuse

Value: TypeAlias = torch.Tensor | float
Activation: TypeAlias = Fusion | Callable[..., torch.Tensor] | None

_FLOAT_MAX = torch.finfo(torch.float32).max


def _along(operand: Any, value: torch.Tensor, axis: int) -> Any:
    if not isinstance(operand, torch.Tensor) or operand.dim() != 1:
        return operand
    if not -value.dim() <= axis < value.dim():
        raise ValueError(f"axis is {axis}; expected one of the value's {value.dim()} axes")
    return operand.view(-1, *[1] * (value.dim() - 1 - axis % value.dim()))


def _stock(fn: Callable[..., torch.Tensor], *operands: Any, axis: int = 1) -> Fusion:
    return fuse(lambda c, *rest: fn(c, *[_along(operand, c, axis) for operand in rest]), *operands)


def _real(c: torch.Tensor) -> torch.Tensor:
    return c if c.is_floating_point() else c.float()


def pass_through() -> Fusion:
    """c"""
    return fuse(lambda c: c)


def scale(s: Value = 1.0, *, axis: int = 1) -> Fusion:
    """s * c"""
    return _stock(lambda c, s: s * c, s, axis=axis)


def bilinear(d: torch.Tensor, alpha: float = 1.0, beta: float = 1.0, *, axis: int = 1) -> Fusion:
    """alpha * c + beta * d"""
    return _stock(lambda c, d, alpha, beta: alpha * c + beta * d, d, alpha, beta, axis=axis)


def scale_add(x1: torch.Tensor, s: float = 1.0, *, axis: int = 1) -> Fusion:
    """s * c + x1"""
    return _stock(lambda c, x1, s: s * c + x1, x1, s, axis=axis)


def clamp(low: float = 0.0, high: float = _FLOAT_MAX) -> Fusion:
    """min(max(c, low), high)"""
    return fuse(torch.clamp, low, high)


def add_clamp(d: torch.Tensor, low: float = 0.0, high: float = _FLOAT_MAX, *, axis: int = 1) -> Fusion:
    """clamp(c + d)"""
    return _stock(lambda c, d, low, high: torch.clamp(c + d, low, high), d, low, high, axis=axis)


def bias_normalize_clamp(
    bias: torch.Tensor,
    mean: torch.Tensor,
    var: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor,
    low: float = 0.0,
    high: float = _FLOAT_MAX,
    eps: float = 1e-4,
    *,
    axis: int = 1,
) -> Fusion:
    """clamp(gamma * (c + bias - mean) / sqrt(var + eps) + beta)"""

    def normalized(c: torch.Tensor, bias: Any, mean: Any, var: Any, gamma: Any, beta: Any, *limits: float) -> Any:
        low, high, eps = limits
        return torch.clamp((c + (bias - mean)) * (gamma / torch.sqrt(var + eps)) + beta, low, high)

    return _stock(normalized, bias, mean, var, gamma, beta, low, high, eps, axis=axis)


def scale_add_scale_add_relu(
    d0: torch.Tensor, d1: torch.Tensor, alpha1: float = 1.0, alpha2: float = 1.0, *, axis: int = 1
) -> Fusion:
    """relu(alpha1 * c + alpha2 * d0 + d1)"""
    return _stock(lambda c, d0, d1, a1, a2: F.relu(a1 * c + a2 * d0 + d1), d0, d1, alpha1, alpha2, axis=axis)


def add_relu(d: torch.Tensor, *, axis: int = 1) -> Fusion:
    """relu(c + d)"""
    return _stock(lambda c, d: F.relu(c + d), d, axis=axis)


def add_relu_add(d0: torch.Tensor, d1: torch.Tensor, *, axis: int = 1) -> Fusion:
    """relu(c + d0) + d1"""
    return _stock(lambda c, d0, d1: F.relu(c + d0) + d1, d0, d1, axis=axis)


def add_hardswish(d: torch.Tensor, *, axis: int = 1) -> Fusion:
    """hardswish(c + d)"""
    return _stock(lambda c, d: F.hardswish(_real(c + d)), d, axis=axis)


def add_hardswish_add(d0: torch.Tensor, d1: torch.Tensor, *, axis: int = 1) -> Fusion:
    """hardswish(c + d0) + d1"""
    return _stock(lambda c, d0, d1: F.hardswish(_real(c + d0)) + d1, d0, d1, axis=axis)


def conv_scale(s_in: Value = 1.0, s_w: Value = 1.0, s_out: Value = 1.0, *, axis: int = 1) -> Fusion:
    """c * s_in * s_w * s_out"""
    return _stock(lambda c, si, sw, so: c * (si * sw * so), s_in, s_w, s_out, axis=axis)


def conv_invscale(s_in: Value = 1.0, s_w: Value = 1.0, s_out: Value = 1.0, *, axis: int = 1) -> Fusion:
    """c / s_in / s_w / s_out"""
    return _stock(lambda c, si, sw, so: c / (si * sw * so), s_in, s_w, s_out, axis=axis)


def conv_scale_add(
    d: torch.Tensor, s_in: Value = 1.0, s_w: Value = 1.0, s_out: Value = 1.0, *, axis: int = 1
) -> Fusion:
    """(c * s_in * s_w + d) * s_out"""
    return _stock(lambda c, d, si, sw, so: (c * (si * sw) + d) * so, d, s_in, s_w, s_out, axis=axis)


def conv_scale_relu(s_in: Value = 1.0, s_w: Value = 1.0, s_out: Value = 1.0, *, axis: int = 1) -> Fusion:
    """relu(c * s_in * s_w) * s_out"""
    return _stock(lambda c, si, sw, so: F.relu(c * (si * sw)) * so, s_in, s_w, s_out, axis=axis)


def scale_scale(s1: Value = 1.0, s2: Value = 1.0, *, axis: int = 1) -> Fusion:
    """c * s1 * s2"""
    return conv_scale(s1, s2, axis=axis)


def scale_scale_relu(s1: Value = 1.0, s2: Value = 1.0, *, axis: int = 1) -> Fusion:
    """relu(c * s1 * s2)"""
    return conv_scale_relu(s1, s2, axis=axis)


def requantize(
    s: Value, activation: Activation = None, *, bias: torch.Tensor | None = None, z: Value | None = None, axis: int = 1
) -> Fusion:
    """s * activation(c + bias), or with `z`, z * activation(s * (c + bias)).

    The store to `out_dtype=torch.int8` then rounds half to even and saturates.
    """
    act, extras = as_fusion("activation", activation) or pass_through()
    inside = z is not None

    def requantized(c: torch.Tensor, bias: Any, s: Any, z: Any, *rest: Any) -> torch.Tensor:
        total, s = _real(c + _along(bias, c, axis)), _along(s, c, axis)
        return _along(z, c, axis) * act(s * total, *rest) if inside else s * act(total, *rest)

    return fuse(requantized, 0 if bias is None else as_tensor("bias", bias), s, 1 if z is None else z, *extras)


def _unary(fn: Callable[..., torch.Tensor], *numbers: float) -> Fusion:
    return fuse(lambda c, *rest: fn(_real(c), *rest), *numbers)


def relu() -> Fusion:
    """max(c, 0)"""
    return fuse(torch.relu)


def sigmoid() -> Fusion:
    """1 / (1 + exp(-c))"""
    return fuse(torch.sigmoid)


def tanh() -> Fusion:
    """tanh(c)"""
    return fuse(torch.tanh)


def absolute() -> Fusion:
    """|c|"""
    return fuse(torch.abs)


def swish(beta: float = 1.0) -> Fusion:
    """c * sigmoid(beta * c)"""
    return _unary(lambda c, beta: c * torch.sigmoid(beta * c), beta)


def logistic(alpha: float = 1.0) -> Fusion:
    """alpha / (1 + alpha * exp(-c))"""
    return _unary(lambda c, alpha: alpha / (1 + alpha * torch.exp(-c)), alpha)


def soft_relu(alpha: float = 1.0) -> Fusion:
    """log(1 + exp(alpha * c)) / alpha"""
    return _unary(lambda c, alpha: F.softplus(c, alpha, 40), alpha)


def power(alpha: float = 0.0, beta: float = 1.0, gamma: float = 2.0) -> Fusion:
    """(alpha + beta * c) ** gamma"""
    return _unary(lambda c, alpha, beta, gamma: (alpha + beta * c) ** gamma, alpha, beta, gamma)


def clipped_relu(alpha: float = 0.0, beta: float = 1.0) -> Fusion:
    """min(max(c, alpha), beta)"""
    return clamp(alpha, beta)


def leaky_relu(alpha: float = 0.01) -> Fusion:
    """c if c >= 0 else alpha * c"""
    return _unary(F.leaky_relu, alpha)


def elu(alpha: float = 1.0) -> Fusion:
    """c if c > 0 else alpha * (exp(c) - 1)"""
    return _unary(F.elu, alpha)


def gelu() -> Fusion:
    """c * (1 + erf(c / sqrt(2))) / 2"""
    return _unary(F.gelu)


def fast_gelu() -> Fusion:
    """gelu by its tanh approximation"""
    return _unary(lambda c: F.gelu(c, approximate="tanh"))


def silu() -> Fusion:
    """c * sigmoid(c)"""
    return _unary(F.silu)
