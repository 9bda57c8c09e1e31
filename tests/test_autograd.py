"""Gradients of the four calls."""

import pytest
import torch
import torch.nn.functional as F
from problems import assert_exact, draw

import convforge as cf
from convforge.sampling.convolutions import CALLS
from convforge.sampling.samples import integers, last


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


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_under_autocast_a_parameter_s_gradient_is_not_rounded_to_half(mode, anywhere):
    x, w = torch.ones(1, 1, 257, device=anywhere), torch.ones(1, 1, 1, device=anywhere, requires_grad=True)
    for _ in range(2):
        with torch.autocast(anywhere, torch.bfloat16):
            y = cf.conv(x, w, padding=1, padding_mode=mode)
        assert torch.autograd.grad(y.sum(), w)[0] == (257 if mode == "zeros" else 259)


def test_a_gradient_penalty_under_autocast_uses_the_weights_of_the_forward_pass(anywhere):
    x, w = integers((1, 2, 4), device=anywhere).requires_grad_(), integers((2, 2, 1), device=anywhere)

    def penalty_gradient(call):
        own = w.clone().requires_grad_()
        with torch.autocast(anywhere, torch.bfloat16):
            y = call(x, own)
        own.detach().zero_()
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), own)

    assert_exact(penalty_gradient(cf.conv), penalty_gradient(F.conv1d))


def test_repeated_backward_passes_follow_their_own_tensors(anywhere):
    shapes, room = ((2, 4, 5), (4, 4, 1), (4,)), integers([41], device=anywhere)
    inputs = [integers(shape, device=anywhere).requires_grad_() for shape in shapes]
    grads = [inputs[0], room[:40].view(2, 4, 5), room[1:].view(2, 4, 5), room[:40].view(5, 4, 2).permute(2, 1, 0)]
    for dy in [*grads, room[0].expand(2, 4, 5)] * 2:
        for frozen in (None, 0, 1):
            args = [t.detach() if i == frozen else t for i, t in enumerate(inputs)]
            wanted = [t for t in args if t.requires_grad]
            assert_exact(*(torch.autograd.grad(call(*args), wanted, dy) for call in (cf.conv, F.conv1d)))


def test_the_scale_of_an_int8_convolution_has_a_gradient(anywhere):
    x, w = integers((1, 4, 5), torch.int8, anywhere), integers((3, 4, 2), torch.int8, anywhere)
    scale = torch.ones(3, device=anywhere, requires_grad=True)
    cf.conv(x, w, epilogue=cf.fusions.scale(scale), out_dtype=torch.float32).sum().backward()
    assert_exact(scale.grad, cf.reference.conv(x, w).sum((0, 2)))
