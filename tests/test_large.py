"""Tensors past 2^31 elements, checked at their far end."""

import math

import pytest
import torch
from filelock import FileLock
from large import BATCH, LAYERS, POOLS, Layer, families
from problems import assert_exact

import convforge as cf
from convforge.runtime.device import describe
from convforge.sampling.convolutions import CALLS
from convforge.sampling.samples import integers

SMALL = Layer((2, 4, 10, 9), 4, 3, 2, 1, dtype=torch.float32)
MAX_WORKSPACE = 40e9  # fits beside the tensors; a family that is forced to pad one channel to eight may want 70 GB


@pytest.fixture
def whole_gpu(tmp_path_factory):
    """Call it to wait until no other of these tests holds memory."""
    if torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("needs a GPU with 70 GB")
    lock = FileLock(tmp_path_factory.getbasetemp().parent / "large.lock")
    yield lock.acquire
    torch.cuda.empty_cache()
    lock.release()


def zero_but(tensor, corner):
    """As a gradient, it confines what there is to compute to the corner."""
    kept = tensor[corner].clone()
    tensor.zero_()[corner] = kept


def assert_only_in(corner, found, expected):
    assert_exact(found[corner], expected)
    found[corner] = 0
    assert not found.any()


def check_convolution(layer, call, device, kernels):
    (x, w, y), (in_x, in_y, window) = layer.tensors(device), layer.far_end()
    zero_but(y, in_y)
    args, options, _ = layer.arguments(call, x[in_x], w, y[in_y], window)
    expected = getattr(cf.reference, call)(*args, **options)
    args, options, out = layer.arguments(call, x, w, y, layer.window)
    first = None
    for kernel in kernels:
        cf.plan(getattr(cf, call), *args, out=out.fill_(math.nan), kernel=kernel, **options)()
        if out is x:
            assert_only_in(in_x, out, expected)
        else:
            assert_exact(out[in_y] if out is y else out, expected)
            first = out.clone() if first is None else first
            assert torch.equal(out, first), f"{kernel} and {kernels[0]} differ"


def check_pool(layer, device):
    (x, _, y), (in_x, in_y, window), taps = layer.tensors(device), layer.far_end(), layer.taps
    zero_but(dy := y.clone(), in_y)
    dx, shape, mean = torch.empty_like(x), x[in_x].shape, {"divisor_override": 4}

    cf.avg_pool(x, taps, out=y.fill_(math.nan), **layer.window, **mean)
    assert_exact(y[in_y], cf.reference.avg_pool(x[in_x], taps, **window, **mean))
    assert not y.isnan().any()
    cf.avg_pool_backward(dy, x.shape, taps, out=dx.fill_(math.nan), **layer.window, **mean)
    assert_only_in(in_x, dx, cf.reference.avg_pool_backward(dy[in_y], shape, taps, **window, **mean))

    highest, where = cf.reference.max_pool(x[in_x], taps, return_indices=True, **window)
    expected = cf.reference.max_pool_backward(dy[in_y].cpu(), where, shape, taps, **window)
    indices = torch.empty_like(y, dtype=torch.int64)
    for mode in ("window", "image", "buffer"):
        options = layer.window | {"index_mode": mode}
        cf.max_pool(x, taps, return_indices=True, out=(y.fill_(math.nan), indices.fill_(-1)), **options)
        assert_exact(y[in_y], highest)
        assert not y.isnan().any() and indices.min() >= 0
        cf.max_pool_backward(dy, indices, x.shape, taps, out=dx.fill_(math.nan), **options)
        assert_only_in(in_x, dx, expected)
    assert_exact(x.as_strided([x.numel()], [1])[indices[in_y]], highest)


@pytest.mark.parametrize("call", CALLS)
def test_the_far_end_of_a_small_convolution(call, device):
    check_convolution(SMALL, call, device, ["portable", "naive"])


def test_the_far_end_of_a_small_pool(device):
    check_pool(SMALL, device)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", LAYERS)
def test_convolution(name, call, whole_gpu):
    programs = families(LAYERS[name], call, describe(torch.device("cuda", torch.cuda.current_device())))
    programs = {family: program for family, program in programs.items() if program.workspace_bytes < MAX_WORKSPACE}
    assert [program.runner for program in programs.values()]  # which compiles, before the wait
    whole_gpu()
    check_convolution(LAYERS[name], call, "cuda", [*programs])


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
def test_pool(name, whole_gpu):
    whole_gpu()
    check_pool(POOLS[name], "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "depthwise, channels first"])
def test_fusions(name, whole_gpu):
    whole_gpu()
    layer = LAYERS[name]
    (x, w, skip), options = layer.tensors("cuda"), layer.window | {"groups": layer.groups}
    total = cf.conv(x.abs(), w, **options) + skip
    epilogue = cf.fuse(lambda y, skip: (y + skip, (y + skip > 0).float().sum((2, 3))), skip)
    y, positive = cf.conv(x, w, x_op=torch.abs, epilogue=epilogue, **options)
    assert torch.equal(y, total)
    assert_exact(positive[-1], (total[-1] > 0).sum((1, 2)))


@pytest.mark.gpu
def test_tensor_operations(whole_gpu):
    whole_gpu()
    a = torch.empty(BATCH, dtype=torch.float16, device="cuda").random_(-2, 3)
    b, out = integers((64, 1, 1024), torch.float16, "cuda"), torch.empty_like(a, memory_format=torch.channels_last)
    assert (cf.set_tensor(out, 3) == 3).all()
    assert torch.equal(cf.tensor_op("mul", a, b, alpha1=2, beta=1, out=out), 2 * a * b + 3)
    assert torch.equal(cf.scale_tensor(out.copy_(a), -2), -2 * a)
    flat, sums = cf.elementwise(torch.neg, a.view(-1)), cf.elementwise(lambda value: value.sum((1, 3)), a)
    assert torch.equal(flat, -a.view(-1))
    assert_exact(sums[-1], a[-1].double().sum((0, 2)))
