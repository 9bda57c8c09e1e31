"""Pooling agrees with the reference, and the reference with PyTorch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact, draw_pool, hooks

import convforge as cf
from convforge.sampling.pools import CALLS, data
from convforge.sampling.samples import last


def assert_agrees(problem, kernel, **more):
    if problem.call.startswith("max"):
        assert_exact(problem.plan(kernel=kernel, **more)(), problem.reference(**more))
        return
    if problem.args[0].itemsize == 1:  # shares of several windows can add up to either side of a tie
        more |= {"out_dtype": torch.float32} if problem.call.endswith("backward") else {}
    cf.check(problem.plan(kernel=kernel, **more)(), problem.reference(**more), terms=64, precision="ieee")


def some_candidate(problem, family, seed, **more):
    return random.Random(seed).choice(problem.accepted(family, **more))


@pytest.mark.parametrize("seed", range(120))
def test_patch_kernel(seed, device):
    problem = draw_pool(seed, device, CALLS[seed % 4])
    assert_agrees(problem, some_candidate(problem, "pool_patch", seed))


@pytest.mark.parametrize("seed", range(32))
def test_large_windows(seed, device):
    problem = draw_pool(seed, device, CALLS[seed % 2 if seed < 24 else seed % 2 + 2], wide=True)
    assert_agrees(problem, some_candidate(problem, "pool_wide" if seed < 24 else "pool", seed))


@pytest.mark.parametrize("seed", range(200, 216))
def test_hooks(seed, device):
    problem = draw_pool(seed, device, CALLS[seed % 4], wide=seed % 8 < 2)
    more = hooks(problem, seed)
    assert_agrees(problem, some_candidate(problem, "pool_wide" if seed % 8 < 2 else "pool", seed, **more), **more)


def test_padding_never_wins_over_negative_bytes(device):
    x = last(torch.full((1, 8, 4, 4), -100, dtype=torch.int8, device=device))
    for kernel in cf.plan(cf.max_pool, x, 4, padding=1)._accepted:
        assert cf.plan(cf.max_pool, x, 4, padding=1, kernel=kernel)().eq(-100).all(), kernel


@pytest.mark.parametrize("seed", range(400))
def test_cpu(seed, cpu):
    problem = draw_pool(seed, cpu, wide=seed % 10 == 0)
    assert_agrees(problem, "cpu", **hooks(problem, seed) if seed % 3 == 0 else {})


@pytest.mark.parametrize("seed", range(100))
def test_the_reference_and_autograd_match_pytorch(seed, cpu):
    rng = random.Random(seed)
    rank, maximum = rng.randint(1, 3), seed % 2
    taps, stride = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3))
    options = {"stride": stride, "padding": [rng.randint(0, f // 2) for f in taps], "ceil_mode": rng.random() < 0.5}
    if maximum:
        options |= {"dilation": [rng.randint(1, 2) for _ in taps], "return_indices": True}
    else:
        options |= {"count_include_pad": rng.random() < 0.5} | (
            {"divisor_override": 3} if seed % 8 == 0 and rank > 1 else {}
        )
    x = data((2, 3, *(rng.randint(7, 10) for _ in taps)), torch.float64, cpu, rng)
    x = (last(x) if seed % 4 < 2 and rank > 1 else x).requires_grad_()
    name = "max_pool" if maximum else "avg_pool"
    theirs = getattr(F, f"{name}{rank}d")(x.contiguous(), taps, **options)
    ours = getattr(cf, name)(x, taps, **options)
    cf.check(getattr(cf.reference, name)(x, taps, **options), theirs, terms=64)
    cf.check(ours, theirs, terms=64)
    ours, theirs = (ours[0], theirs[0]) if maximum else (ours, theirs)
    assert ours.stride()[1] == 1 if x.stride()[1] == 1 else ours.is_contiguous()
    dy = torch.randn(ours.shape, dtype=x.dtype)
    cf.check(torch.autograd.grad(ours, x, dy), torch.autograd.grad(theirs, x, dy), terms=64)


@pytest.mark.parametrize("call", CALLS)
def test_second_derivatives_with_fusions(call, cpu):
    options = {"stride": 2, "padding": [(1, 0), (2, 1)], "ceil_mode": True, "layout": "NHWC"}
    x, scale = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 5, 4, 2), (2,)))
    y, indices = cf.max_pool(x.detach(), 3, return_indices=True, **options)
    rest = {"max_pool_backward": (indices, x.shape), "avg_pool_backward": (x.shape,)}.get(call, ())

    def pooled(value, scale):
        fusions = {"dy_op" if rest else "x_op": cf.fuse(torch.mul, scale), "epilogue": lambda v: (v * scale).sin()}
        return getattr(cf, call)(value, *rest, 3, **options, **fusions)

    inputs = (y.requires_grad_() if rest else x, scale)
    assert torch.autograd.gradcheck(pooled, inputs) and torch.autograd.gradgradcheck(pooled, inputs)


@pytest.mark.parametrize(
    ("taps", "dtype"), [(3, torch.uint8), (15, torch.uint8), (16, torch.int16), (182, torch.int32)]
)
@pytest.mark.parametrize("return_indices", [False, True])
def test_autograd_keeps_only_the_smallest_indices(taps, dtype, return_indices, cpu):
    x, saved = torch.randn(1, 2, taps + 1, taps, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        y = cf.max_pool(x, taps, stride=1, return_indices=return_indices)
    assert saved == [dtype]
    y = y[0] if return_indices else y
    assert_exact(torch.autograd.grad(y.sum(), x), torch.autograd.grad(F.max_pool2d(x, taps, 1).sum(), x))


def test_autograd_beside_returned_indices(anywhere):
    x = last(torch.randn(2, 4, 7, 6, device=anywhere)).requires_grad_()
    y, indices = cf.max_pool(x, 3, stride=2, padding=1, return_indices=True, epilogue=torch.sin)
    expected, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    assert torch.equal(indices, places)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert dx.stride() == x.stride()
    cf.check(dx, torch.autograd.grad(expected.sin().sum(), x)[0], terms=4, precision="ieee")


def test_the_three_meanings_of_an_index(anywhere):
    x = last(torch.arange(2.0 * 2 * 4, device=anywhere).view(1, 2, 2, 4))
    for mode, expected in {"image": [5, 7, 5, 7], "window": [3, 3, 3, 3], "buffer": [10, 14, 11, 15]}.items():
        y, indices = cf.max_pool(x, 2, return_indices=True, index_mode=mode)
        assert indices.flatten().tolist() == expected and indices.dtype == torch.int64
        dx = cf.max_pool_backward(y, indices, x.shape, 2, index_mode=mode)
        assert torch.equal(dx, x * ((x % 8 == 5) | (x % 8 == 7)))


def test_a_window_wholly_in_the_padding(anywhere):
    x, options = torch.tensor([[[-math.inf, 3.0]]], device=anywhere), {"padding": [(3, 0)], "stride": 2}
    y, indices = cf.max_pool(x, 2, return_indices=True, **options)
    assert (y.tolist(), indices.tolist()) == ([[[-math.inf, -math.inf]]], [[[-1, 0]]])
    assert cf.max_pool(x[..., 1:].to(torch.int8), 2, **options).tolist() == [[[-128, 3]]]
    assert cf.avg_pool(x[..., 1:], 2, count_include_pad=False, **options).tolist() == [[[0, 3]]]


def test_faults_known_from_other_libraries(anywhere):
    dy = torch.randn(1, 2, 5, 5, dtype=torch.float64, device=anywhere)
    assert_exact(*(cf.avg_pool_backward(each, (1, 2, 4, 4), 2, stride=1, padding=1) for each in (last(dy), dy)))
    x = torch.rand(1, 3, 255, 255, device=anywhere).half()
    cf.check(cf.avg_pool(x, 255), x.double().mean((2, 3), keepdim=True))
    assert cf.max_pool(torch.full((1, 1, 4, 4, 4), math.nan, device=anywhere), 2).isnan().all()


def test_out_takes_the_indices_too(anywhere):
    x = torch.randn(1, 2, 6, device=anywhere)
    out = (x.new_empty(1, 2, 3), x.new_empty(1, 2, 3, dtype=torch.int16))
    assert all(a is b for a, b in zip(cf.max_pool(x, 2, return_indices=True, out=out), out, strict=True))
    assert_exact(out, F.max_pool1d(x, 2, return_indices=True))
    assert_exact(cf.max_pool(x, 2, return_indices=True, out=out[0]), out)


def test_an_empty_batch(anywhere):
    x = torch.empty(0, 2, 4, 4, device=anywhere, requires_grad=True)
    for library in (cf.reference, cf):
        y, indices = library.max_pool(x, 2, return_indices=True)
        assert y.shape == indices.shape == library.avg_pool(x, 2).shape == (0, 2, 2, 2)
    assert torch.autograd.grad(y.sum(), x)[0].shape == x.shape


X = torch.zeros(1, 2, 20, 20)
Y, INDICES = torch.zeros(1, 2, 10, 10), torch.zeros(1, 2, 10, 10, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cf.max_pool(X, 21), "the window spans 21"),
        (lambda: cf.max_pool(X, (2, 2, 2)), "kernel_size is"),
        (lambda: cf.max_pool(X, 2, stride=0), "stride holds 0"),
        (lambda: cf.max_pool(X[0, 0], 2), "expected batch, channels"),
        (lambda: cf.max_pool(X.long(), 2), "the dtype of x"),
        (lambda: cf.max_pool(X, 2, layout="NHWK"), "layout is 'NHWK'"),
        (lambda: cf.max_pool(X, 2, index_mode="flat"), "index_mode is 'flat'"),
        (lambda: cf.max_pool(X, 2, return_indices=True, index_dtype=torch.uint8), "holds indices to 399"),
        (lambda: cf.max_pool(X, 1, out=X), "out overlaps"),
        (lambda: cf.avg_pool(X, 2, divisor_override=0), "divisor_override is 0"),
        (lambda: cf.avg_pool_backward(Y, (1, 2, 22, 20), 2), "dy has shape"),
        (lambda: cf.max_pool_backward(Y, INDICES[..., 1:], X.shape, 2), "indices has shape"),
        (lambda: cf.max_pool_backward(Y, Y, X.shape, 2), "the dtype of indices"),
    ],
)
def test_bad_arguments(call, message, cpu):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
