"""A diffusion model's residual branch: each sample's scale and shift, and SiLU, come before the convolution."""

import torch
import torch.nn.functional as F

import convforge as cf

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 32, 8, 8, device=device).to(memory_format=torch.channels_last)
w = torch.randn(32, 32, 3, 3, device=device) / 17
scale, shift = torch.randn(2, 64, device=device).chunk(2, dim=1)  # from the time step's embedding


def modulate(x, scale, shift):
    return F.silu(x * (1 + scale[:, :, None, None]) + shift[:, :, None, None])


# The padding stays zero, though modulate(0) is not.
plan = cf.plan(cf.conv, x, w, padding=1, x_op=cf.fuse(modulate, scale, shift), epilogue=cf.fuse(torch.add, x))

cf.check(plan(), F.conv2d(modulate(x, scale, shift), w, padding=1) + x, terms=32 * 9)
print(f"The steps {plan.steps} match PyTorch's result.")
