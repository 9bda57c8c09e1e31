"""Each limit in the manual can be reached, and what lies past it is refused before any work."""

import functools
import itertools

import pytest
import torch
from problems import assert_exact

import convforge as cf
from convforge.sampling.samples import integers


def meta(*shape):
    return torch.empty(shape, device="meta")


def adding(count):
    return lambda value: functools.reduce(torch.add, itertools.repeat(value, count), value)


# What is limited, how to ask for so much of it, the limit, and the words of the refusal.
LIMITS = {
    "spatial axes": (lambda n: cf.conv(meta(1, 1, *[2] * n), meta(1, 1, *[1] * n)), 3, "1 to 3 spatial axes"),
    "axes of a pool": (lambda n: cf.max_pool(meta(1, 1, *[2] * n), 1), 3, "1 to 3 spatial axes"),
    "axes of a tensor operation": (lambda n: cf.scale_tensor(meta(*[1] * n), 2), 32, "the limit is 32"),
    "length": (lambda n: cf.conv(meta(1, 1, n), meta(1, 1, 1)), 2**30, str(2**30)),
    "padded length": (lambda n: cf.conv(meta(1, 1, 1), meta(1, 1, 1), padding=[(0, n - 1)]), 2**30, str(2**30)),
    "transposed length": (lambda n: cf.conv_transpose(*[meta(1, 1, 2)] * 2, stride=n - 2), 2**30, str(2**30)),
    "batch": (lambda n: cf.conv(meta(n, 1, 1), meta(1, 1, 1)), 2**30, str(2**30)),
    "channels": (lambda n: cf.conv(meta(1, n, 1), meta(1, n, 1)), 2**30, str(2**30)),
    "filters": (lambda n: cf.conv(meta(1, 1, 1), meta(n, 1, 1)), 2**30, str(2**30)),
    "channels of a pool": (lambda n: cf.max_pool(meta(1, n, 1), 1), 2**30, str(2**30)),
    "taps of a pool": (lambda n: cf.avg_pool(meta(1, 1, n, 2**15), (n, 2**15)), 2**15, str(2**30)),
    "operations": (lambda n: cf.elementwise(adding(n), meta(2)), 1000, "more than 1000 operations"),
    "tensors": (lambda n: cf.elementwise(lambda *each: sum(each), *[meta(2) for _ in range(n)]), 32, "limit is 32"),
    "results": (lambda n: cf.elementwise(lambda value: tuple(value + i for i in range(n)), meta(2)), 32, "32"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_where_the_manual_says(name):
    ask, limit, message = LIMITS[name]
    ask(limit)
    with pytest.raises(ValueError, match=message):
        ask(limit + 1)


def test_an_endless_function_is_stopped():
    with pytest.raises(ValueError, match="more than 1000 operations"):
        cf.elementwise(adding(10**15), meta(2))


def test_the_longest_function_runs_and_has_a_gradient(anywhere):
    x = integers([4], device=anywhere).requires_grad_()
    y = cf.elementwise(adding(1000), x)
    assert_exact(y, 1001 * x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1001] * 4


def test_the_most_tensors_and_results_fit_a_convolution(anywhere):
    x = integers((1, 2, 4), device=anywhere)
    operands = [integers((1, 1, 3), device=anywhere).requires_grad_() for _ in range(32)]
    epilogue = cf.fuse(lambda total, *each: tuple(total * one for one in each), *operands)
    found, total = cf.conv(x, x[..., :2], epilogue=epilogue), cf.conv(x, x[..., :2])
    assert_exact(found, tuple(total * one for one in operands))
    assert_exact(torch.autograd.grad(sum(found).sum(), operands), (total,) * 32)


def test_the_most_axes_run(anywhere):
    a, b = (integers([1, 2, 1, 1, 1, 1, 1, 1][::way] * 4, device=anywhere) for way in (1, -1))
    assert_exact(cf.tensor_op("mul", a, b), a * b)


@pytest.mark.parametrize("taps", [3, 20_001])
def test_the_cpu_makes_no_padding_that_it_does_not_read(taps, cpu):
    x, window = torch.randn(2, 4, 5, 5, requires_grad=True), {"stride": 20_000, "padding": 20_000 + taps // 2}
    calls = [("max_pool", taps, {"return_indices": True}), ("avg_pool", taps, {"count_include_pad": False})]
    calls.append(("conv", torch.randn(4, 4, 3, 3), {"padding": [(20_000, 30_000)] * 2}))
    for name, second, more in calls:
        result = getattr(cf, name)(x, second, **window | more)
        cf.check(result, getattr(cf.reference, name)(x, second, **window | more), terms=36)
        y = result[0] if name == "max_pool" else result
        assert y.shape == (2, 4, 3, 3) and torch.autograd.grad(y[..., 1, 1].sum(), x)[0].any()
