"""An int8 layer: an exact int32 sum, then bias, ReLU and each channel's scale on the way back to int8."""

import torch
import torch.nn.functional as F

import convforge as cf

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 32, 8, 8, device=device).to(memory_format=torch.channels_last)
w, bias = torch.randn(32, 32, 3, 3, device=device) / 17, torch.randn(32, device=device)
expected = F.relu(F.conv2d(x, w, bias, padding=1))

# One step of each integer: for the whole tensor, or for each filter.
x_step, w_step, y_step = x.abs().max() / 127, w.abs().amax((1, 2, 3)) / 127, expected.max() / 127
x8 = cf.elementwise(torch.div, x, x_step, out_dtype=torch.int8)  # the store rounds and saturates
w8 = cf.elementwise(torch.div, w, w_step[:, None, None, None], out_dtype=torch.int8)
bias32 = (bias / (x_step * w_step)).round().int()

requantize = cf.fusions.requantize(x_step * w_step / y_step, F.relu, bias=bias32)
y8 = cf.conv(x8, w8, padding=1, epilogue=requantize, out_dtype=torch.int8)

cf.check(y8 * y_step, expected, atol=2 * y_step.item())
print("The int8 result is within two steps of the float one.")
