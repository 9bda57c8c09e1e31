"""Layers with more than 2^31 elements, and the corner of one that the reference can afford."""

from typing import NamedTuple

import torch

import convforge as cf
from convforge.planning.program import program_for
from convforge.workloads.layers import random_tensor


class Layer(NamedTuple):
    shape: tuple[int, ...]  # of x
    k: int
    taps: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    dtype: torch.dtype = torch.float16
    last: bool = True

    @property
    def output(self):
        return [(size + 2 * self.padding - self.taps) // self.stride + 1 for size in self.shape[2:]]

    @property
    def window(self):
        return {"stride": self.stride, "padding": self.padding}

    def tensors(self, device):
        """x, w and y, as small integers."""
        n, c, *size = self.shape
        shapes = (self.shape, (self.k, c // self.groups, *[self.taps] * len(size)), (n, self.k, *self.output))
        return [random_tensor(shape, self.dtype, device, self.last).random_(-2, 3) for shape in shapes]

    def far_end(self):
        """Indices of the last few results and of the inputs that they read, and the window that joins just those."""
        firsts = [max(size - 3, 0) for size in self.output]
        starts = [first * self.stride - self.padding for first in firsts]
        in_x, in_y = ((slice(-1, None), ..., *(slice(max(i, 0), None) for i in each)) for each in (starts, firsts))
        return in_x, in_y, {"stride": self.stride, "padding": [(max(-start, 0), self.padding) for start in starts]}

    def arguments(self, call, x, w, y, window):
        """Those of a convolution that reads two of the three and writes the other, which is returned last."""
        options = window | {"groups": self.groups, "precision": "tf32"}
        if call == "conv_transpose":
            options["output_padding"] = [(size + 2 * self.padding - self.taps) % self.stride for size in self.shape[2:]]
        *args, result = {
            "conv": (x, w, y),
            "conv_transpose": (y, w, x),
            "conv_backward_data": (y, w, x.shape, x),
            "conv_backward_weight": (x, y, w.shape, w),
        }[call]
        return args, options, result


def families(layer, call, device):
    """A program for each that takes the layer. Going backward, the naive one would take minutes."""
    args, options, out = layer.arguments(call, *layer.tensors("meta"), layer.window)
    problem = cf.plan(getattr(cf, call), *args, out=out, **options)._call.problem
    names = {name.partition("_")[0] for name in program_for(problem, device).accepted}
    return {name: program_for(problem, device, name) for name in sorted(names - {"naive"} if call != "conv" else names)}


BATCH = (33, 64, 1024, 1024)

LAYERS = {
    "dense": Layer(BATCH, 64, 3, padding=1),
    "dense, channels first": Layer(BATCH, 64, 3, 2, 1, last=False),
    "pointwise": Layer(BATCH, 64, 1, dtype=torch.bfloat16),
    "pointwise, channels first": Layer(BATCH, 64, 1, last=False),
    "grouped": Layer(BATCH, 64, 3, padding=1, groups=16),
    "depthwise": Layer(BATCH, 64, 3, padding=1, groups=64),
    "depthwise, channels first": Layer(BATCH, 64, 3, padding=1, groups=64, last=False),
    "three channels in": Layer((33, 3, 1024, 1024), 64, 3, padding=1),
    "patches": Layer((700, 3, 1024, 1024), 48, 4, 4),
    "more pixels than 32 bits count": Layer((2100, 1, 1024, 1024), 1, 3, padding=1),
    "so many in one volume": Layer((1, 1, 1300, 1300, 1300), 1, 2),
    "the longest sequence": Layer((1, 3, 2**30 - 2), 3, 3, padding=1, last=False),
    # From reports against other libraries.
    "one image, pytorch#117736": Layer((1, 514, 2048, 2048), 1, 3, padding=1, last=False),
    "a batch, pytorch#128936": Layer((64, 128, 513, 513), 128, 3, 2, dtype=torch.bfloat16, last=False),
    "a video, pytorch#128947": Layer((1, 256, 5, 1090, 1922), 64, 3, padding=1, dtype=torch.float32, last=False),
}

POOLS = {
    "a batch": Layer(BATCH, 64, 3, padding=1),
    "one image, channels first": Layer((1, 514, 2048, 2048), 514, 3, 2, 1, last=False),
    "one volume": Layer((1, 1, 1300, 1300, 1300), 1, 2, 2),
    "whole images": Layer((33_000, 64, 32, 32), 64, 32, 32),
}
