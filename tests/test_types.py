"""A fusion computes in fp32, yet its types and their limits are those of eager PyTorch."""

import math

import pytest
import torch
from graphs import folded
from problems import assert_exact
from torch.utils._pytree import tree_leaves

import convforge as cf

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

SCALE = torch.tensor([4.0]).half()
FUNCTIONS = {
    "nan_to_num": torch.nan_to_num,
    "nan_to_num in place": lambda x: (x * 4).nan_to_num_(nan=2, neginf=-1),
    "nan_to_num of a product": lambda x: (x * SCALE).nan_to_num() / 2,
    "nan_to_num once widened": lambda x: x.float().nan_to_num(),
    "tests": lambda x: ((x * 4).isinf(), (x * 4).isfinite(), (x * -4).isposinf(), (x.float() * 4).isinf()),
    "comparisons": lambda x: (x * 4 == math.inf, (x * 4).abs() < float("inf"), x == 0.1, x > 0.1, x >= 0.1),
    "finfo": lambda x: (x * 4).clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max),
    "finfo of a captured tensor": lambda x: x.clamp(-1, 1) * torch.finfo(SCALE.dtype).eps,
    "a cast that closes": lambda x: x.float() * 1024,
    "a cast and back": lambda x: ((x.float() * 2).to(x.dtype), (x.double() * 2).type_as(x), x.to(torch.float32)),
    "a cast is a copy": lambda x: (x.float().mul_(2), x),
    "a type for each": lambda x: (x * 2, x.float(), x.bfloat16(), torch.zeros_like(x, dtype=torch.float32)),
    "promotion": lambda x: (x * torch.tensor(2.0), x * torch.tensor([2.0]), (x > 1) * 2.0, torch.where(x > 1, x, 0)),
}


def assert_same(found, expected):
    assert [each.dtype for each in tree_leaves(found)] == [each.dtype for each in tree_leaves(expected)]
    assert_exact(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_is_the_eager_function(name, dtype, cpu):
    fn, largest = FUNCTIONS[name], torch.finfo(dtype).max
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.1, 100, largest, -largest / 2, largest / 4], dtype=dtype)
    expected = fn(x.clone())
    assert_same(cf.elementwise(fn, x), expected)
    if dtype == torch.float16:
        assert_same(torch.compile(lambda x: cf.elementwise(fn, x), backend=folded(), fullgraph=True)(x), expected)
        cf.check(expected, cf.reference.elementwise(fn, x))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"epilogue": torch.nan_to_num}, 65504),
        ({"epilogue": lambda y: y.nan_to_num(posinf=3), "bias": torch.ones(8)}, 3),
        ({"epilogue": lambda y: y.clamp(max=torch.finfo(y.dtype).max)}, 65504),
        ({"epilogue": lambda y: (y.float() * 2).nan_to_num()}, 65504),
        ({"epilogue": torch.isinf}, True),
        ({"epilogue": lambda y: y / 10}, 8000),
        ({"epilogue": torch.nan_to_num, "out_dtype": torch.float32}, 80000),
        ({"x_op": lambda x: (x * 1000).nan_to_num(), "w_op": lambda w: w / 100, "out_dtype": torch.float32}, 524032),
    ],
)
def test_a_convolution_has_the_limits_of_what_it_stores(options, expected, anywhere):
    x, w = (torch.full(shape, 100.0, device=anywhere).half() for shape in ((1, 8, 2), (8, 8, 1)))
    options = {name: each.to(anywhere) if name == "bias" else each for name, each in options.items()}
    for call in (cf.conv, cf.reference.conv, torch.compile(cf.conv, backend=folded(), fullgraph=True)):
        assert (call(x, w, **options) == expected).all()


def test_a_guard_passes_no_gradient_where_it_replaces(anywhere):
    x = torch.tensor([1.0, 1000.0], device=anywhere).half().requires_grad_()
    assert torch.autograd.grad(cf.elementwise(lambda x: (x * 100).nan_to_num(), x).sum(), x)[0].tolist() == [100, 0]


def test_a_mean_of_nothing_is_nan_and_a_sum_of_nothing_is_zero(anywhere):
    def both(y):
        return y.mean((0, 2)), y.sum((0, 2))

    x = torch.ones(1, 1, 3, device=anywhere)
    for mean, total in (
        cf.conv(x[:0], x, epilogue=both),
        cf.max_pool(x[:0], 2, epilogue=both),
        cf.elementwise(both, x[:0]),
    ):
        assert mean.isnan().all() and total.tolist() == [0]
