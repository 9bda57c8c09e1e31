"""What a kernel cannot do as eager PyTorch does is refused by name, and no more than that."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convforge as cf


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def binarised(value):
    value.data = value.sign()
    return value


def clamped_unseen(value, scale):
    value = value * scale
    with torch.no_grad():
        value.clamp_(0, 0.5)
    return value


REFUSED = {
    "softmax": lambda v: v.softmax(1),
    "cumsum": lambda v: v.cumsum(1),
    "flip": lambda v: v.flip(2),
    "amax": lambda v: v - v.amax(),
    "glu": lambda v: F.glu(v, 1),
    "rand": lambda v: v + torch.rand(v.shape),
    "rand_like": lambda v: v + torch.rand_like(v),
    "item": lambda v: v if v[0, 0, 0] > 0 else -v,
    "requires_grad cannot": lambda v: v + (v.round() - v).detach() if v.requires_grad else v.round(),
    "grad cannot": cf.fuse(lambda v, p: v if p.grad is None else v - p.grad, torch.ones(1, requires_grad=True)),
    "after a sum": lambda v: v - v.mean(),
    "moves the value": lambda v: v.transpose(1, 2),
    "writes to a view": lambda v: v[:].add_(1),
    "clamp_ cannot .* writes to a view": lambda v: (v.data.clamp_(0, 0.5), v),
    "neg_ cannot .* writes to a view": lambda v: (v.detach(), v.neg_()),
    "mul_ cannot .* captured tensor": functools.partial(lambda v, mean: v - mean.mul_(0.9), mean=torch.ones(1)),
    "would enlarge": lambda v: torch.zeros(1).add_(v),
    "setting data": binarised,
    "detach_": lambda v: v.detach_(),
    "register_hook": lambda v: v.register_hook(torch.neg) and v,
    "__reduce_ex__ cannot .* copy and pickle": lambda v: v * copy.copy(v),
    "__deepcopy__ cannot .* copy and pickle": lambda v: v * copy.deepcopy(v),
    "stride cannot": lambda v: v * v.stride(1),
    "storage_offset cannot": lambda v: v * v.storage_offset(),
    "list of tensors": cf.fuse(lambda v, a: v * torch.tensor([a, 1, 2, 3]), torch.tensor(2.0)),
    "clamp_ in a no_grad block": cf.fuse(clamped_unseen, torch.ones(1, requires_grad=True)),
    "expected a tensor": lambda v: 3,
    r"operand 'scale' \(3,\) do not broadcast": cf.fuse(lambda v, scale: v * scale, torch.ones(3)),
    r"operand 'big' \(2, 1, 1\) does not broadcast": cf.fuse(lambda v, big: v * big, torch.ones(2, 1, 1)),
    "autograd.Function": cf.fuse(lambda v, s: StraightThrough.apply(v * s), torch.ones(1, requires_grad=True)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fused_is_refused_by_name(message, cpu):
    with pytest.raises((ValueError, TypeError), match=message):
        cf.conv(torch.ones(1, 1, 4), torch.ones(4, 1, 1), epilogue=REFUSED[message])


def test_no_gradient_passes_through_a_no_grad_block(cpu):
    def scaled(value):
        with torch.no_grad():
            scale, first = value.abs().add_(1), value[:1]
        return value * scale + first

    x = torch.tensor([-2.0, 3.0], requires_grad=True)
    assert torch.autograd.grad(cf.elementwise(scaled, x).sum(), x)[0].tolist() == [3, 4]
    assert cf.elementwise(clamped_unseen, x.detach(), 2).tolist() == [0, 0.5]


def test_a_function_may_wrap_an_array_and_sees_it_change(cpu):
    array = np.array([1, 2], dtype=np.float32)

    def scaled(value):
        return value * torch.from_numpy(array) + torch.Tensor([10, 20])

    assert cf.elementwise(scaled, torch.ones(2)).tolist() == [11, 22]
    array += 2
    assert cf.elementwise(scaled, torch.ones(2)).tolist() == [13, 24]
