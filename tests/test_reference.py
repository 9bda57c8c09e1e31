"""The reference agrees with PyTorch, and `check` tells right from wrong."""

import pytest
import torch
import torch.nn.functional as F
from problems import draw

import convforge as cf
from convforge.sampling.convolutions import CALLS


def forward(x, w, bias=None, *, padding, padding_mode=None, precision=None, **options):
    for axis, pad in enumerate(padding):
        mode = padding_mode[axis] if padding_mode else "zeros"
        pads = [amount for other in reversed(range(len(padding))) for amount in (pad if other == axis else (0, 0))]
        x = F.pad(x, pads, "constant" if mode == "zeros" else mode)
    return getattr(F, f"conv{len(padding)}d")(x, w, bias, **options)


def pytorch(call, args, options):
    a, b, *rest = (arg.double() if isinstance(arg, torch.Tensor) else arg for arg in args)
    if call == "conv":
        return forward(a, b, *rest, **options)
    if call == "conv_transpose":
        options = {name: value for name, value in options.items() if name != "precision"}
        padding, extra = options.pop("padding"), options.pop("output_padding")
        whole = getattr(F, f"conv_transpose{len(padding)}d")(a, b, **options)
        whole = F.pad(whole, [amount for more in extra[::-1] for amount in (0, more)])
        whole = F.pad(whole, [-amount for pad in padding[::-1] for amount in pad])
        return whole + rest[0].view(-1, *[1] * len(padding)) if rest else whole
    unknown = torch.zeros(rest[0], dtype=torch.float64, requires_grad=True)
    if call == "conv_backward_data":
        return torch.autograd.grad(forward(unknown, b, **options), unknown, a)[0]
    return torch.autograd.grad(forward(a, unknown, **options), unknown, b)[0]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("seed", range(40))
def test_reference_matches_pytorch(call, seed):
    problem = draw(seed, "cpu", call, arrangement="first")
    assert torch.equal(problem.reference().double(), pytorch(call, problem.args, problem.options))


def test_named_layouts_are_permutations():
    x, w, bias = torch.randn(2, 6, 5, 7).double(), torch.randn(4, 3, 3, 2).double(), torch.randn(4).double()
    expected = F.conv2d(x, w, bias, groups=2)
    flow = cf.reference.conv(
        x.permute(0, 2, 3, 1), w.permute(2, 3, 1, 0), bias, groups=2, layouts=("NHWC", "YXCK", "NHWK")
    )
    torch.testing.assert_close(flow, expected.permute(0, 2, 3, 1))
    x, w = x.view(2, 2, 3, 5, 7).transpose(0, 1), w.view(2, 2, 3, 3, 2)
    grouped = cf.reference.conv(x, w, bias, layouts=("GNCHW", "GKCYX", "GNKHW"))
    torch.testing.assert_close(grouped, expected.view(2, 2, 2, 3, 6).transpose(0, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_check_accepts_one_rounding_and_finds_one_bad_element(dtype):
    expected = torch.randn(4, 50, dtype=torch.float64)
    cf.check(expected.to(dtype), expected)
    wrong = expected.clone()
    wrong[2, 7] += 1
    with pytest.raises(AssertionError, match=r"1 of 200 .* \(2, 7\)"):
        cf.check(wrong.to(dtype), expected, terms=1000)


def test_check_bounds_errors_by_the_type():
    expected = torch.randn(1000, dtype=torch.float64)
    with pytest.raises(AssertionError):
        cf.check(expected.bfloat16().half(), expected, terms=100)
    with pytest.raises(AssertionError):
        cf.check(expected.half().float(), expected, terms=100, precision="ieee")
    cf.check(expected.half().float(), expected, terms=100, precision="tf32")


def test_check_on_special_values_integers_and_shapes():
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 1])
    cf.check(special, special.double())
    for other in (special.roll(1), -special, torch.ones(4), special[:3]):
        with pytest.raises(AssertionError):
            cf.check(other, special)
    with pytest.raises(AssertionError):
        cf.check(torch.tensor([2**60 + 1]), torch.tensor([2**60]))
