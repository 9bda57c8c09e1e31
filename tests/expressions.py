"""Element-wise functions that are finite and smooth enough on any input, and random compositions of them."""

import torch
import torch.nn.functional as F

ACTIVATIONS = (
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "rrelu", "gelu", "silu", "mish", "hardtanh", "hardswish"),
    *("hardsigmoid", "hardshrink", "softshrink", "softplus", "softsign", "tanhshrink", "logsigmoid", "sigmoid", "tanh"),
)


def within(domain, *names):
    return {name: lambda x, name=name: getattr(torch, name)(domain(x)) for name in names}


UNARY = {
    **{name: getattr(F, name) for name in ACTIVATIONS},
    **{name: getattr(torch, name) for name in ("sin", "cos", "atan", "asinh", "erf", "erfc", "abs", "neg", "square")},
    **within(lambda x: x.abs() + 1.5, "log", "log2", "log10", "log1p", "acosh"),
    **within(lambda x: x * x + 1, "sqrt", "rsqrt", "reciprocal"),
    **within(lambda x: x.tanh() * 0.9, "exp", "exp2", "expm1", "tan", "sinh", "cosh", "asin", "acos", "atanh", "sinc"),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_beta": lambda x: F.softplus(x, 2, 3),
    "threshold": lambda x: F.threshold(x, 0.5, -1),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min": lambda x: x.clamp(min=0),
    "cube": lambda x: x**3,
    "power": lambda x: (x.abs() + 1) ** 1.7 + 2 ** x.tanh(),
    "logit": lambda x: torch.logit(x.sigmoid(), 1e-2),
    "rsub": lambda x: 1 - x,
    "in_place": lambda x: F.relu((x + 1).mul_(2), inplace=True),
    "detach": lambda x: x * x.detach(),
    "nan_to_num": torch.nan_to_num,
}

BINARY = {
    "add": lambda a, b: torch.add(a, b, alpha=2),
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda a, b: a / (b * b + 1),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "hypot": lambda a, b: torch.hypot(a, b.abs() + 1),
    "atan2": lambda a, b: torch.atan2(a, b.abs() + 1),
    "pow": lambda a, b: (a.abs() + 1) ** b.tanh(),
    "lerp": lambda a, b: torch.lerp(a, b, 0.75),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5),
    "logaddexp": torch.logaddexp,
    "xlogy": lambda a, b: torch.xlogy(a, b * b + 1),
    "where": lambda a, b: torch.where((a > b) & ~(b >= 1) | (a == 2), a, 0.5 * b),
    "masked_fill": lambda a, b: a.masked_fill(b < 0, 3) * (a != b),
    "clamp_between": lambda a, b: torch.clamp(a, -b.abs() - 0.25, b.abs() + 0.25),
    "steps": lambda a, b: a.floor() + b.ceil() + (a / 2).round() + (b / 2).trunc() + a.sign() + b.frac(),
    "remainders": lambda a, b: a % 1.5 + torch.fmod(b, 1.5) + torch.copysign(a, b) + torch.fmax(a, b + 0.125),
}

JUMPS = ("hardshrink", "threshold", "where", "masked_fill", "steps", "remainders", "softplus_beta")


def compose(rng, count, length):
    """A function of `count` tensors that uses them all. It has no jump, where fp32 and fp64 could part."""
    unary, binary = ([f for name, f in table.items() if name not in JUMPS] for table in (UNARY, BINARY))
    steps = [(rng.choice(unary), rng.choice(binary), i % count) for i in range(1, length + 1)]

    def function(*operands):
        value = operands[0]
        for f, g, other in steps:
            value = g(f(value), operands[other]).asinh()
        return value

    return function
