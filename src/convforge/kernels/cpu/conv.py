"""The sum of a convolution, through ATen."""

from collections.abc import Sequence
from typing import Any

import torch

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.layout import channels_last_order
from ...problem.strided import dense_strides
from ...problem.window import Window
from .fused import pad_by, read_factor


def _image(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _alike(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """With the very strides of one memory format. ATen guesses the format from those of axes of length 1 too, and
    has oneDNN misread a tensor about which it guessed wrongly."""
    rank = tensors[0].dim()
    order = channels_last_order(rank) if rank > 3 and tensors[0].stride(1) == 1 else tuple(range(rank))
    return [t.permute(order).contiguous().as_strided(t.shape, dense_strides(t.shape, order)) for t in tensors]


def _padded(x: torch.Tensor, window: Window) -> tuple[torch.Tensor, list[int]]:
    """x with the padding that ATen cannot add itself, and the even padding that it can."""
    pads, even = [], []
    for dim, axis in enumerate(window, 2):
        if axis.mode != "zeros":
            at, last = torch.arange(axis.reach, device=x.device) - axis.left, axis.input - 1
            repeated = {"reflect": last - (last - at.abs()).abs(), "circular": at % axis.input}
            x = x.index_select(dim, repeated.get(axis.mode, at.clamp(0, last)))
            axis = axis.padded()
        spare = axis.input + 2 * axis.left - axis.reach
        native = 0 <= spare < axis.stride
        pads.append((0, 0) if native else (axis.left, axis.reach - axis.input - axis.left))
        even.append(axis.left if native else 0)
    return pad_by(x, pads), even


def convolve(problem: ConvProblem, arguments: Sequence[Any]) -> torch.Tensor:
    # Doubles hold int8's sums exactly, and ATen's integer convolutions are few and slow.
    dtype = problem.accumulator if problem.dtype.is_floating_point else torch.float64
    a, b = _image(read_factor(arguments, problem.a, dtype)), read_factor(arguments, problem.b, dtype)
    window, groups = problem.window, problem.groups
    stride, dilation, none = [s.stride for s in window], [s.dilation for s in window], [0] * len(window)
    if problem.direction is Direction.BACKWARD_WEIGHT:
        x, padding = _padded(a, window)
        like = x.new_empty(groups * problem.sizes[1], *problem.sizes[2:])
        total = torch.ops.aten.convolution_backward(
            *_alike(_image(b), x, like), None, stride, padding, dilation, False, none, groups, (False, True, False)
        )[1].unflatten(0, (groups, -1))
    else:
        if problem.direction is Direction.FORWARD:
            x, padding = _padded(a, window)
            x, w = _alike(x, b.flatten(0, 1))
            total = torch.convolution(x, w, None, stride, padding, dilation, False, none, groups)
        else:
            dy, w = _alike(a, b.transpose(1, 2).flatten(0, 1))
            whole = torch.convolution(dy, w, None, stride, none, dilation, True, none, groups)
            total = pad_by(whole, [(-axis.left, axis.input + axis.left - axis.reach) for axis in window])
        total = total.unflatten(1, (groups, -1)).transpose(0, 1)
    return total if problem.dtype.is_floating_point else total.long().int()
