"""Subclasses of PyTorch's modules that differ only in who does the arithmetic. They have no state of their own."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

from . import functional

_PLAIN = (torch.Tensor, nn.Parameter, type(None))


def _overridable(function: Callable[..., Any], tensors: int) -> Callable[..., Any]:
    """A tensor subclass gets to wrap the call, and a symbolic trace to record it, as with PyTorch's functions."""

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def call(*args: Any, **kwargs: Any) -> Any:
        subclasses = tuple(arg for arg in args[:tensors] if type(arg) not in _PLAIN)
        if subclasses and has_torch_function(subclasses):
            return handle_torch_function(call, subclasses, *args, **kwargs)
        return function(*args, **kwargs)

    return call


conv, conv_transpose = _overridable(functional.conv, 3), _overridable(functional.conv_transpose, 3)
max_pool, avg_pool = _overridable(functional.max_pool, 1), _overridable(functional.avg_pool, 1)


class _Conv:
    def _conv_forward(self: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return conv(input, weight, bias, self.stride, self.padding, self.dilation, self.groups, self.padding_mode)


class _ConvTranspose:
    def forward(self: Any, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        sizes = (self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation)
        extra = self._output_padding(input, output_size, *sizes)
        return conv_transpose(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class _MaxPool:
    _rank: ClassVar[int]

    def forward(self: Any, input: torch.Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return max_pool(input, *window, self.return_indices, rank=self._rank)


class _AvgPool:
    _rank: ClassVar[int]
    divisor_override: int | None = None  # PyTorch's 1-D module has none

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return avg_pool(input, *window, self.count_include_pad, self.divisor_override, rank=self._rank)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` on convforge's kernels."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` on convforge's kernels."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` on convforge's kernels."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on convforge's kernels."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on convforge's kernels."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on convforge's kernels."""


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    """`torch.nn.MaxPool1d` on convforge's kernels."""

    _rank = 1


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on convforge's kernels."""

    _rank = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    """`torch.nn.MaxPool3d` on convforge's kernels."""

    _rank = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    """`torch.nn.AvgPool1d` on convforge's kernels."""

    _rank = 1


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on convforge's kernels."""

    _rank = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    """`torch.nn.AvgPool3d` on convforge's kernels."""

    _rank = 3
