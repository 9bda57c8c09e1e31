"""The sum of a convolution, through ATen."""

from collections.abc import Sequence
from typing import Any

import torch

from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.layout import channels_last_order
from ...problem.strided import dense_strides
from ...problem.window import Window
from .fused import read_factor
from .windows import Reading


def _image(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _alike(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """With the very strides of one memory format. ATen guesses the format from those of axes of length 1 too, and
    has oneDNN misread a tensor about which it guessed wrongly."""
    rank = tensors[0].dim()
    order = channels_last_order(rank) if rank > 3 and tensors[0].stride(1) == 1 else tuple(range(rank))
    return [t.permute(order).contiguous().as_strided(t.shape, dense_strides(t.shape, order)) for t in tensors]


def _repeated(reading: Reading, mode: str) -> Reading:
    """With the input position that each place in the padding repeats."""
    at, last = reading.positions, reading.length - 1
    modes = {"zeros": at, "reflect": last - (last - at.abs()).abs(), "circular": at % reading.length}
    return reading._replace(positions=modes.get(mode, at.clamp(0, last)))


def _padded(x: torch.Tensor, window: Window) -> tuple[torch.Tensor, Window]:
    """x with the padding that ATen cannot add itself, and the window over that, whose padding is even."""
    axes = []
    for dim, axis in enumerate(window, 2):
        even = axis.mode == "zeros" and 0 <= axis.input + 2 * axis.left - axis.reach < axis.stride
        if not even or axis.left > axis.input:  # some of ATen's kernels would make all of so much padding
            reading = _repeated(Reading.of(axis, every_tap=True), axis.mode)
            x, axis = reading.gather(x, dim), reading.axis
        axes.append(axis)
    return x, tuple(axes)


def _options(window: Window, transposed: bool, groups: int) -> tuple[Any, ...]:
    """ATen's arguments from the stride on."""
    stride, padding, dilation = zip(*((axis.stride, axis.left, axis.dilation) for axis in window), strict=True)
    return stride, padding, dilation, transposed, [0] * len(window), groups


def convolve(problem: ConvProblem, arguments: Sequence[Any]) -> torch.Tensor:
    # Doubles hold int8's sums exactly, and ATen's integer convolutions are few and slow.
    dtype = problem.accumulator if problem.dtype.is_floating_point else torch.float64
    a, b = _image(read_factor(arguments, problem.a, dtype)), read_factor(arguments, problem.b, dtype)
    groups = problem.groups
    if problem.direction is Direction.BACKWARD_WEIGHT:
        x, window = _padded(a, problem.window)
        like = x.new_empty(groups * problem.sizes[1], *problem.sizes[2:])
        total = torch.ops.aten.convolution_backward(
            *_alike(_image(b), x, like), None, *_options(window, False, groups), (False, True, False)
        )[1].unflatten(0, (groups, -1))
    else:
        if problem.direction is Direction.FORWARD:
            x, window = _padded(a, problem.window)
            x, w = _alike(x, b.flatten(0, 1))
            total = torch.convolution(x, w, None, *_options(window, False, groups))
        else:
            readings = [Reading.of(axis, every_tap=True) for axis in problem.window]
            dy, w = _alike(a, b.transpose(1, 2).flatten(0, 1))
            total = torch.convolution(dy, w, None, *_options(tuple(each.axis for each in readings), True, groups))
            for dim, reading in enumerate(readings, 2):
                total = reading.scatter(total, dim)
        total = total.unflatten(1, (groups, -1)).transpose(0, 1)
    return total if problem.dtype.is_floating_point else total.long().int()
