"""A convolution that also returns batch norm's statistics, in the same pass, and trains through them."""

import torch
import torch.nn.functional as F

import convforge as cf

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(4, 32, 8, 8, device=device).to(memory_format=torch.channels_last)
w = (torch.randn(32, 32, 3, 3, device=device) / 17).requires_grad_()
bias = torch.full((32,), 30.0, device=device)
running_mean = bias + 0.1


def with_moments(y, centre):
    # Taken about zero, E[y^2] - E[y]^2 would cancel wherever the mean is large beside the spread.
    offset = y - centre[:, None, None]
    return y, offset.mean((0, 2, 3)), (offset * offset).mean((0, 2, 3))


def normalize(y, mean, variance):
    return (y - mean[:, None, None]) * torch.rsqrt(variance[:, None, None] + 1e-5)


y, first, second = cf.conv(x, w, bias, padding=1, precision="ieee", epilogue=cf.fuse(with_moments, running_mean))
result = cf.elementwise(normalize, y, running_mean + first, second - first * first)

expected = F.batch_norm(F.conv2d(x.double(), w.double(), bias.double(), padding=1), None, None, training=True)
dy = torch.randn_like(result)
cf.check(result, expected, atol=1e-4)
cf.check(torch.autograd.grad(result, w, dy), torch.autograd.grad(expected, w, dy.double()), atol=1e-3)
print("The statistics and their gradient match PyTorch's.")
