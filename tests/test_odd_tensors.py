"""Tensors and modes of PyTorch under which reading memory would be the wrong thing to do."""

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact
from torch.autograd import forward_ad

import convforge as cf
from convforge.sampling.samples import integers, last


class Wrapper(torch.Tensor):
    """As a DTensor or a quantized weight is."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def wrapped(x):
    return torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, device=x.device)


def freed(x):
    """As FSDP leaves a parameter between steps."""
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize("hollow", [wrapped, freed])
def test_a_tensor_without_memory_is_refused_even_after_a_real_one_like_it(hollow, anywhere):
    x = torch.ones(1, 2, 4, device=anywhere)
    assert cf.conv(x, x).item() == 8
    with pytest.raises(TypeError, match="no memory of its own"):
        cf.conv(x, hollow(x))


def test_a_negated_view_is_refused(anywhere):
    x = torch.ones(1, 2, 4, device=anywhere)
    with pytest.raises(ValueError, match="resolve_neg"):
        cf.conv(x, x._neg_view())


def test_a_tangent_is_not_dropped(anywhere):
    x = torch.ones(1, 2, 4, device=anywhere)
    with forward_ad.dual_level():
        assert cf.conv(x, x).item() == 8
        with pytest.raises(ValueError, match="tangent"):
            cf.conv(forward_ad.make_dual(x, x), x)


def test_vmap_is_refused(anywhere):
    x = torch.ones(3, 1, 2, 4, device=anywhere)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(cf.conv)(x, x)


@pytest.mark.parametrize("epilogue", [None, torch.tanh])
def test_a_gradient_of_zeros_that_has_no_memory(epilogue, anywhere):
    x = torch.ones(1, 2, 4, device=anywhere, requires_grad=True)
    assert not torch.autograd.grad(cf.conv(x, x, epilogue=epilogue).sgn(), x)[0].any()


def test_an_option_that_is_held_in_a_tensor_may_change(cpu):
    x, stride = torch.ones(1, 1, 8), torch.tensor(1)
    assert [cf.conv(x, x[..., :1], stride=stride.fill_(step)).numel() for step in (1, 2, 4)] == [8, 4, 2]


def test_the_default_type_decides_what_an_integer_times_a_float_is(anywhere):
    x, half = torch.ones(2, dtype=torch.int32, device=anywhere), lambda value: value * 0.5
    assert cf.elementwise(half, x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert cf.elementwise(half, x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_number_too_large_for_an_integer_tensor_wraps_as_in_pytorch(anywhere):
    x = torch.arange(4, dtype=torch.int32, device=anywhere)
    assert_exact(cf.elementwise(lambda value: value + (2**32 + 5), x), x + (2**32 + 5))
    with pytest.raises(ValueError, match="64 bits"):
        cf.elementwise(lambda value: value + 2**70, x)


def test_the_default_device_does_not_reach_cpu_calls(cpu):
    x = integers((1, 2, 6, 6))
    expected = F.max_pool2d(F.conv2d(F.pad(x, (1,) * 4, "reflect"), x[..., :3, :3]), 2, return_indices=True)
    with torch.device("meta"):
        for library in (cf, cf.reference):
            y = library.conv(x, x[..., :3, :3], padding=1, padding_mode="reflect")
            assert_exact(library.max_pool(y, 2, return_indices=True), expected)


def test_the_stride_of_an_axis_of_length_1_does_not_mislead_onednn(cpu):
    x, w = last(integers((2, 256, 9, 16, 5))), integers((256, 128, 2, 2, 1))
    options = {"stride": [2, 1, 3], "dilation": [2, 1, 1], "groups": 2}
    for filters in (w, last(w)):
        assert_exact(cf.conv_transpose(x, filters, **options), cf.reference.conv_transpose(x, w, **options))


def mixed_calls(x, other):
    return {
        "w": lambda: cf.conv(x, other),
        "bias": lambda: cf.conv(x, x, other[0, 0, :1]),
        "operand": lambda: cf.conv(x, x, x_op=cf.fuse(torch.add, other)),
        "captured": lambda: cf.conv(x, x, x_op=lambda value: value + other),
        "out": lambda: cf.avg_pool(x, 1, out=other),
        "indices": lambda: cf.max_pool_backward(x, other.long(), x.shape, 1),
        "b": lambda: cf.tensor_op("add", x, other),
    }


@pytest.mark.parametrize("argument", mixed_calls(None, None))
def test_tensors_on_different_devices_are_refused(argument, device):
    x = torch.ones(1, 2, 4, device=device)
    for first, second in ((x, x.to("cpu" if x.is_cuda else "meta")), (x.to("cpu" if x.is_cuda else "meta"), x)):
        mixed_calls(first, first.clone())[argument]()
        with pytest.raises(ValueError, match=f"on {second.device}"):
            mixed_calls(first, second)[argument]()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_the_gpu_of_its_tensors():
    x = last(integers((2, 64, 8, 8), torch.float16))
    for device in ("cuda:0", "cuda:1"):
        assert_exact(cf.conv(x.to(device), x[..., :3, :3].to(device)), cf.reference.conv(x, x[..., :3, :3]))
    with pytest.raises(ValueError, match="is on cuda:1"):
        cf.conv(x.to("cuda:0"), x.to("cuda:1"))
