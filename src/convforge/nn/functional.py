"""The calls with the arguments of `torch.nn.functional`, whose input may lack the batch axis."""

from collections.abc import Callable
from typing import Any

import torch

from .. import ops


def _per_axis(value: Any) -> Any:
    """PyTorch lets a list of one stand for every axis, and an empty one for the default."""
    if isinstance(value, tuple | list) and len(value) < 2 and not (value and isinstance(value[0], tuple)):
        return value[0] if value else None
    return value


def _batched(call: Callable[..., Any], rank: int, input: torch.Tensor, *args: Any, **options: Any) -> Any:
    if input.dim() == rank + 2:
        return call(input, *args, **options)
    if input.dim() != rank + 1:
        raise ValueError(f"input has shape {tuple(input.shape)}; expected {rank + 2} axes, or {rank + 1} unbatched")
    result = call(input.unsqueeze(0), *args, **options)
    return tuple(each.squeeze(0) for each in result) if isinstance(result, tuple) else result.squeeze(0)


def conv(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> torch.Tensor:
    window = {"stride": _per_axis(stride), "padding": _per_axis(padding), "dilation": _per_axis(dilation)}
    return _batched(ops.conv, weight.dim() - 2, input, weight, bias, **window, groups=groups, padding_mode=padding_mode)


def conv_transpose(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> torch.Tensor:
    window = {"stride": _per_axis(stride), "padding": _per_axis(padding), "dilation": _per_axis(dilation)}
    window["output_padding"] = _per_axis(output_padding)
    return _batched(ops.conv_transpose, weight.dim() - 2, input, weight, bias, **window, groups=groups)


def convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> torch.Tensor:
    if transposed:
        return conv_transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(input, weight, bias, stride, padding, dilation, groups)


def max_pool(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
) -> Any:
    window = {"stride": _per_axis(stride), "padding": _per_axis(padding), "dilation": _per_axis(dilation)}
    flags = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return _batched(ops.max_pool, rank, input, _per_axis(kernel_size), **window, **flags)


def max_pool_with_indices(input: torch.Tensor, *args: Any, return_indices: bool = True, **kwargs: Any) -> Any:
    return max_pool(input, *args[:5], **kwargs | {"return_indices": True})


def avg_pool(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> torch.Tensor:
    window = {"stride": _per_axis(stride), "padding": _per_axis(padding), "ceil_mode": ceil_mode}
    divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _batched(ops.avg_pool, rank, input, _per_axis(kernel_size), **window, **divisor)
