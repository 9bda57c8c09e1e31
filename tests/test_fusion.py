"""A fused function means what it means in eager PyTorch, and so does its derivative."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from expressions import BINARY, UNARY, compose
from problems import assert_exact

import convforge as cf
from convforge.problem.dtypes import FP8

KINKS = torch.tensor([-25, -6, -3, -2, -1, -0.5, 0, 0.25, 0.5, 1, 2, 3, 6, 25])


def assert_like_eager(ours, eager, tensors, tolerance):
    narrow = [tensor.clone().requires_grad_() for tensor in tensors]
    wide = [tensor.double().cpu().requires_grad_() for tensor in tensors]
    got, wanted = ((r if isinstance(r, tuple) else (r,)) for r in (ours(*narrow), eager(*wide)))
    weights = [torch.randn_like(result) for result in wanted]
    got += torch.autograd.grad(
        got, narrow, [w.to(g) for w, g in zip(weights, got, strict=True)], materialize_grads=True
    )
    wanted += torch.autograd.grad(wanted, wide, weights, materialize_grads=True)
    for actual, expected in zip(got, wanted, strict=True):
        cf.check(actual, expected, rtol=tolerance, atol=tolerance * max(expected.abs().max().item(), 1e-3))


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_each_operation_and_its_gradient_at_the_kinks(name, anywhere):
    fn = UNARY.get(name) or BINARY[name]
    tensors = [KINKS] if name in UNARY else list(torch.meshgrid(KINKS[1:-1], KINKS[1:-1], indexing="ij"))
    assert_like_eager(functools.partial(cf.elementwise, fn), fn, [t.to(anywhere) for t in tensors], 2e-6)


def test_nan_and_infinity_pass_as_in_pytorch(anywhere):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    names = (
        "relu",
        "relu6",
        "elu",
        "leaky_relu",
        "hardtanh",
        "hardsigmoid",
        "softplus",
        "sigmoid",
        "clamp",
        "threshold",
    )

    def every(x):
        return *(UNARY[name](x) for name in names), torch.maximum(x, x * 0 + 1), torch.minimum(x * 0, x), x.isfinite()

    cf.check(cf.elementwise(every, x.to(anywhere)), every(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8, torch.int8, torch.int64, torch.bool])
def test_casts_are_pytorchs(dtype, anywhere):
    x = torch.randn(500) * 10 ** torch.randint(-4, 6 if dtype.is_floating_point else 2, (500,)).float()
    assert_exact(cf.elementwise(lambda x: x.to(dtype).float(), x.to(anywhere)), x.to(dtype).float())


def test_integer_arithmetic_is_pytorchs(anywhere):
    def every(a, b):
        return (
            a // b,
            a % b,
            torch.div(a, b, rounding_mode="trunc"),
            (a << 2) >> 1,
            ~a ^ b,
            -a * b**2,
            a.abs().max(b),
            a.sum(1),
        )

    a, b = torch.arange(-9, 9, dtype=torch.int32)[:, None].repeat(1, 4), torch.tensor([-4, -1, 2, 5], dtype=torch.int32)
    got = cf.elementwise(every, a.to(anywhere), b.to(anywhere))
    assert [result.dtype for result in got] == [result.dtype for result in every(a, b)]
    assert_exact(got, every(a, b))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, *FP8])
def test_stores_round_half_to_even_and_saturate(dtype, anywhere):
    x = torch.tensor([-1e12, -1000, -2.5, -0.5, 0.5, 1.5, 2.5, 17, 19, 126.5, 1000, 1e12])
    info = torch.finfo(dtype) if dtype in FP8 else torch.iinfo(dtype)
    expected = (x if dtype in FP8 else x.round()).double().clamp(info.min, info.max)
    assert_exact(cf.elementwise(lambda x: x, x.to(anywhere), out_dtype=dtype), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_fusions_and_gradients_match_eager_float64(seed, anywhere):
    rng = random.Random(seed)
    x_op, w_op, tail = compose(rng, 2, 2), compose(rng, 2, 1), compose(rng, 3, 4)
    shapes = [(2, 4, 6, 5), (6, 2, 3, 2), (6,), (2, 4, 1, 1), (2,), (6,), (2, 6, 3, 6)]
    options = {"stride": (2, 1), "padding": 1, "groups": 2}

    def epilogue(total, vector, skip):
        y = tail(total, vector[:, None, None], skip)
        return y, (y * y).sum((0, 2, 3)), y.mean(1, keepdim=True)

    def ours(x, w, bias, a, b, vector, skip):
        hooks = {"x_op": cf.fuse(x_op, a), "w_op": cf.fuse(w_op, b), "epilogue": cf.fuse(epilogue, vector, skip)}
        return cf.conv(x, w, bias, precision="ieee", **options, **hooks)

    def eager(x, w, bias, a, b, vector, skip):
        return epilogue(F.conv2d(x_op(x, a), w_op(w, b), bias, **options), vector, skip)

    assert_like_eager(ours, eager, [torch.randn(shape).to(anywhere) for shape in shapes], 1e-4)


def test_padding_stays_zero_under_a_prologue(anywhere):
    x, w = torch.zeros(1, 32, 3, device=anywhere).half(), torch.ones(8, 32, 3, device=anywhere).half()
    for name in cf.plan(cf.conv, x, w, padding=1)._accepted:
        if not name.endswith("pingpong"):
            y = cf.plan(cf.conv, x, w, padding=1, x_op=lambda v: v + 1, kernel=name)()
            assert y[0, 0].tolist() == [64, 96, 64]
