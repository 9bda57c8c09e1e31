"""The ready-made fusions follow Composable Kernel's formulas."""

import torch
import torch.nn.functional as F
from problems import assert_exact

import convforge as cf
from convforge import fusions
from convforge.sampling.samples import integers


def stock_cases():
    d, v = torch.randn(2, 3, 4).double(), torch.rand(3).double() + 0.5
    k = v[:, None]
    hardswish = lambda t: t * (t + 3).clamp(0, 6) / 6  # noqa: E731
    return {
        "pass_through": ((), lambda c: c),
        "scale": ((v,), lambda c: c * k),
        "bilinear": ((d, 2, 3), lambda c: 2 * c + 3 * d),
        "scale_add": ((d, 2), lambda c: 2 * c + d),
        "clamp": ((0, 1), lambda c: c.clamp(0, 1)),
        "add_clamp": ((v, 0, 1), lambda c: (c + k).clamp(0, 1)),
        "bias_normalize_clamp": (
            (v, 2 * v, 3 * v, 4 * v, 5 * v),
            lambda c: (4 * k * (c - k) / (3 * k + 1e-4).sqrt() + 5 * k).relu(),
        ),
        "scale_add_scale_add_relu": ((d, v, 2, 3), lambda c: (2 * c + 3 * d + k).relu()),
        "add_relu": ((v,), lambda c: (c + k).relu()),
        "add_relu_add": ((v, d), lambda c: (c + k).relu() + d),
        "add_hardswish": ((v,), lambda c: hardswish(c + k)),
        "add_hardswish_add": ((v, d), lambda c: hardswish(c + k) + d),
        "conv_scale": ((2, v, 5), lambda c: 10 * c * k),
        "conv_invscale": ((2, 4, 5), lambda c: c / 40),
        "conv_scale_add": ((d, 2, 3, 5), lambda c: (6 * c + d) * 5),
        "conv_scale_relu": ((2, -3, 5), lambda c: (-6 * c).relu() * 5),
        "scale_scale": ((2, 3), lambda c: 6 * c),
        "scale_scale_relu": ((2, -3), lambda c: (-6 * c).relu()),
        "requantize": ((v, torch.tanh), lambda c: k * c.tanh()),
        "relu": ((), torch.relu),
        "sigmoid": ((), lambda c: 1 / (1 + (-c).exp())),
        "tanh": ((), torch.tanh),
        "absolute": ((), torch.abs),
        "swish": ((2,), lambda c: c / (1 + (-2 * c).exp())),
        "logistic": ((2,), lambda c: 2 / (1 + 2 * (-c).exp())),
        "soft_relu": ((2,), lambda c: (1 + (2 * c).exp()).log() / 2),
        "power": ((1, 2, 3), lambda c: (1 + 2 * c) ** 3),
        "clipped_relu": ((), lambda c: c.clamp(0, 1)),
        "leaky_relu": ((0.2,), lambda c: torch.where(c >= 0, c, 0.2 * c)),
        "elu": ((2,), lambda c: torch.where(c > 0, c, 2 * c.expm1())),
        "gelu": ((), F.gelu),
        "fast_gelu": ((), lambda c: F.gelu(c, approximate="tanh")),
        "silu": ((), F.silu),
    }


def test_every_stock_fusion_follows_its_formula(cpu):
    cases, x, w = stock_cases(), torch.randn(2, 2, 4).double(), torch.randn(3, 2, 1).double()
    public = {n for n, f in vars(fusions).items() if getattr(f, "__module__", "") == fusions.__name__ and n[0] != "_"}
    assert public == set(cases)
    for name, (args, formula) in cases.items():
        torch.testing.assert_close(
            cf.conv(x, w, epilogue=getattr(fusions, name)(*args)), formula(F.conv1d(x, w)), msg=name
        )


def test_requantizing_for_each_channel_in_a_named_layout(anywhere):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((2, 7, 32), (16, 3, 32)))
    bias, scale = integers([16], torch.int32) * 1000, 2.0 ** torch.randint(-10, -7, (16,))
    total = F.conv1d(x.mT.double(), w.mT.double()).mT + bias
    for z, expected in ((None, scale * total.relu()), (-2, -2 * (scale * total).relu())):
        epilogue = fusions.requantize(scale.to(anywhere), fusions.relu(), bias=bias.to(anywhere), z=z, axis=-1)
        y = cf.conv(
            x.to(anywhere), w.to(anywhere), layouts=("NWC", "KXC", "NWK"), epilogue=epilogue, out_dtype=torch.int8
        )
        assert_exact(y, expected.round().clamp(-128, 127))
