"""Gradients of the four calls."""

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact, draw

import convforge as cf
from convforge.cli.selftest.convolutions import CALLS
from convforge.cli.selftest.samples import integers, last


@pytest.mark.parametrize("seed", range(48))
def test_first_and_second_derivatives_match_finite_differences(seed, cpu):
    problem = draw(seed, cpu, CALLS[seed % 4], torch.float64, channels=(1, 2))
    tensors = [
        torch.randn_like(t, dtype=torch.float64).requires_grad_() for t in problem.args if isinstance(t, torch.Tensor)
    ]
    epilogue = torch.tanh if seed % 3 == 0 else None

    def call(*tensors):
        return getattr(cf, problem.call)(*tensors, *problem.args[len(tensors) :], epilogue=epilogue, **problem.options)

    assert torch.autograd.gradcheck(call, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_half_precision_gradients_match_a_pytorch_module(mode, device):
    module = torch.nn.Conv2d(8, 16, 3, 2, 2, padding_mode=mode).double()
    module.weight.data, module.bias.data = integers((16, 8, 3, 3)).double(), integers([16]).double()
    wide = [integers((2, 8, 6, 7)).double().requires_grad_(), module.weight, module.bias]
    narrow = [(last(t) if t.dim() > 1 else t).detach().to(device, torch.float16).requires_grad_() for t in wide]
    y, dy = cf.conv(*narrow, stride=2, padding=2, padding_mode=mode), integers((2, 16, 4, 5))
    grads = torch.autograd.grad(y, narrow, dy.to(y))
    assert_exact(grads, torch.autograd.grad(module(wide[0]), wide, dy.double()))
    assert grads[1].stride() == narrow[1].stride()


def test_only_what_the_derivative_reads_is_saved(cpu):
    x, w, skip = (torch.randn(shape, requires_grad=True) for shape in ((1, 2, 5), (2, 2, 1), (1, 2, 5)))

    def saved(epilogue):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: tensors.append(t) or t, lambda t: t):
            cf.conv(x, w, epilogue=cf.fuse(epilogue, skip))
        return len(tensors)

    assert saved(torch.add) == 2
    assert saved(lambda total, skip: total.relu() + skip) == 3


def test_autocast_casts_the_factors_and_gradients_keep_their_types(anywhere):
    x, w, bias = (integers(shape, device=anywhere).requires_grad_() for shape in ((1, 2, 5), (3, 2, 2), (3,)))
    with torch.autocast(anywhere, torch.bfloat16):
        y = cf.conv(x, w, bias)
    assert y.dtype == torch.bfloat16
    grads = torch.autograd.grad(y.sum(), (x, w, bias))
    assert all(grad.dtype == torch.float32 for grad in grads)
    assert_exact(grads, torch.autograd.grad(F.conv1d(x, w, bias).sum(), (x, w, bias)))


def test_the_scale_of_an_int8_convolution_has_a_gradient(anywhere):
    x, w = integers((1, 4, 5), torch.int8, anywhere), integers((3, 4, 2), torch.int8, anywhere)
    scale = torch.ones(3, device=anywhere, requires_grad=True)
    cf.conv(x, w, epilogue=cf.fusions.scale(scale), out_dtype=torch.float32).sum().backward()
    assert_exact(scale.grad, cf.reference.conv(x, w).sum((0, 2)))
