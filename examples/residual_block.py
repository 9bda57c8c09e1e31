"""A ResNet basic block for inference in two kernels: batch norm, the skip and ReLU ride in the convolutions."""

import torch
import torch.nn.functional as F

import convforge as cf

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 32, 8, 8, device=device).to(memory_format=torch.channels_last)
convs = [torch.nn.Conv2d(32, 32, 3, padding=1, bias=False, device=device) for _ in range(2)]
norms = [torch.nn.BatchNorm2d(32, device=device).eval() for _ in range(2)]


def normalized(acc, norm):
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    return (acc - norm.running_mean[:, None, None]) * scale[:, None, None] + norm.bias[:, None, None]


with torch.no_grad():
    hidden = cf.conv(x, convs[0].weight, padding=1, epilogue=lambda acc: F.relu(normalized(acc, norms[0])))
    y = cf.conv(hidden, convs[1].weight, padding=1, epilogue=lambda acc: F.relu(normalized(acc, norms[1]) + x))
    expected = F.relu(norms[1](convs[1](F.relu(norms[0](convs[0](x))))) + x)

cf.check(y, expected, terms=2 * 32 * 9)
print("The fused block matches PyTorch's.")
