"""Every operation gives PyTorch's value and gradient at zeros, ties, poles, infinities and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from expressions import ACTIVATIONS

import convforge as cf

SIZES = [0, 1e-30, 1e-3, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 6, 20, 50, 100, 1e30, math.inf]
SPECIAL = torch.tensor([math.nan, *SIZES, *(-float(size) for size in SIZES)])
FEW = torch.tensor([math.nan, -math.inf, -2, -1, -0.0, 0, 0.25, 0.5, 1, 2, math.inf])

NAMED = """abs neg sign sgn square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan asin
    acos atan sinh cosh asinh acosh atanh floor ceil trunc round frac logit nan_to_num deg2rad rad2deg isnan isinf
    isposinf isneginf isfinite signbit logical_not""".split()
UNARY = {name: getattr(F, name) for name in ACTIVATIONS} | {name: getattr(torch, name) for name in NAMED}
UNARY |= {f"pow {power}": lambda x, power=power: x**power for power in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 1.5)}
UNARY |= {f"{base} pow": lambda x, base=base: base**x for base in (-2, 0, 0.5, 1, 2)}
UNARY |= {
    "sinc": lambda x: torch.sinc(torch.where(x.abs() < 0.01, x * 0, x).clamp(-2.75, 2.75)),
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus, steep": lambda x: F.softplus(x, 2, 3),
    "softplus, negative": lambda x: F.softplus(x, -1),
    "threshold": lambda x: F.threshold(x, 0.5, -1),
    "elu, scaled": lambda x: F.elu(x, 2),
    "celu, scaled": lambda x: F.celu(x, 0.5),
    "leaky_relu, flat": lambda x: F.leaky_relu(x, 0),
    "softshrink 0": lambda x: F.softshrink(x, 0),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp, empty": lambda x: x.clamp(2, -1),
    "clamp, one point": lambda x: x.clamp(1, 1),
    "clamp, low": lambda x: x.clamp(min=0),
    "clamp, high": lambda x: x.clamp(max=0.5),
    "clamp, nan": lambda x: x.clamp(math.nan, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(math.inf),
    "logit, bounded": lambda x: torch.logit(x, 0.25),
    "nan_to_num, given": lambda x: x.nan_to_num(1, 0, -0.5),
    "round, decimals": lambda x: x.round(decimals=1),
    "rsub": lambda x: 1 - x,
    "by zero": lambda x: x / 0,
    "remainder": lambda x: x % 2,
    "xlogy, number": lambda x: torch.xlogy(x, 0),
    "xlogy, of zero": lambda x: torch.xlogy(0, x),
    "bool": lambda x: x.bool(),
}

NAMED = """add sub mul div pow atan2 hypot copysign fmod remainder floor_divide maximum minimum fmax fmin logaddexp
    xlogy heaviside clamp_min clamp_max lt le gt ge eq ne logical_and logical_or logical_xor""".split()
BINARY = {name: getattr(torch, name) for name in NAMED} | {
    "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "div floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "add, scaled": lambda a, b: torch.add(a, b, alpha=0),
    "clamp, low": lambda a, b: a.clamp(min=b),
    "clamp, high": lambda a, b: a.clamp(max=b),
    "prelu": lambda a, b: F.prelu(a[None], b)[0],
    "lerp 0": lambda a, b: torch.lerp(a, b, 0),
    "lerp 0.75": lambda a, b: torch.lerp(a, b, 0.75),
    "where": lambda a, b: torch.where(a > b, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b < 0, -math.inf),
}
TERNARY = {name: getattr(torch, name) for name in ("clamp", "lerp", "addcmul", "addcdiv")}


def outcome(call, tensors):
    """The result, and the gradients under a gradient of ones and one of zeros, as a branch not taken gets."""
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    found = {"result": (result := call(*tensors))}
    for seed in (1, 0) if result.requires_grad else ():
        try:
            grads = torch.autograd.grad(result, tensors, torch.full_like(result, seed), True, materialize_grads=True)
        except RuntimeError as error:
            assert "not implemented" in str(error)
            break
        found |= {f"gradient {i} under {seed}": grad for i, grad in enumerate(grads)}
    return {name: value.detach().cpu() for name, value in found.items()}


def faults(fn, tensors, device):
    ours = outcome(lambda *operands: cf.elementwise(fn, *operands), [tensor.to(device) for tensor in tensors])
    # ATen's vector code and its scalar code differ at some of these points, and every other element takes the latter.
    spaced = lambda *operands: fn(*(torch.stack([each, each], 1)[:, 0] for each in operands))  # noqa: E731
    for (name, theirs), other in zip(outcome(fn, tensors).items(), outcome(spaced, tensors).values(), strict=True):
        assert ours[name].dtype == theirs.dtype
        got = ours[name].double()
        close = [torch.isclose(got, each.double(), 2e-5, 1e-6, equal_nan=True) for each in (theirs, other)]
        for i in (~(close[0] | close[1])).nonzero().flatten():
            yield f"{name} at {[tensor[i].item() for tensor in tensors]}: {got[i]}, not {theirs[i]}"


@pytest.mark.parametrize("name", UNARY)
def test_one_operand(name, anywhere):
    assert not list(faults(UNARY[name], [SPECIAL], anywhere))


@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name, anywhere):
    assert not list(faults(BINARY[name], torch.cartesian_prod(FEW, FEW).T.contiguous(), anywhere))


@pytest.mark.parametrize("name", TERNARY)
def test_three_operands(name, anywhere):
    assert not list(faults(TERNARY[name], torch.cartesian_prod(FEW, FEW, FEW).T.contiguous(), anywhere))
