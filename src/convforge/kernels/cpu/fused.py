"""Read operands, run an expression and store its results with PyTorch's operations, as the GPU kernels do."""

from collections.abc import Sequence
from typing import Any

import torch

from ...fusion.primitives import evaluate
from ...problem import dtypes
from ...problem.conv import Operand, Source
from ...problem.expression import Fused, Result
from ...problem.strided import Strided


def tensor_of(arguments: Sequence[Any], strided: Strided) -> torch.Tensor:
    base = arguments[strided.slot]
    return base.as_strided(strided.sizes, strided.strides, base.storage_offset() + strided.offset // base.itemsize)


def apply(arguments: Sequence[Any], fused: Fused, *values: torch.Tensor) -> list[torch.Tensor]:
    inputs = [*values, *(tensor_of(arguments, operand) for operand in fused.operands)]
    return evaluate(fused.expression, inputs, [arguments[scalar.slot] for scalar in fused.scalars])


def narrow(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round half to even; integers and fp8 saturate."""
    if value.dtype == dtype:
        return value
    if dtype in dtypes.FP8:
        return value.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    if dtype in dtypes.INTEGER:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        if not value.is_floating_point():
            return value.long().clamp(low, high).to(dtype)
        if dtype.itemsize <= 2:
            return value.nan_to_num(0).round().clamp(low, high).to(dtype)
        whole = value.double().nan_to_num(0).round().clamp(low, high)
        return torch.where(whole >= high, high, whole.to(dtype))  # int64's largest is no double
    return value.to(dtype)


def _upsampled(arguments: Sequence[Any], source: Source, dtype: torch.dtype) -> torch.Tensor:
    tensor = tensor_of(arguments, source.tensor).to(dtype)
    for axis, times in enumerate(source.repeats):
        tensor = tensor.repeat_interleave(times, axis) if times > 1 else tensor
    return tensor


def read_factor(arguments: Sequence[Any], operand: Operand, dtype: torch.dtype) -> torch.Tensor:
    if operand.seam is not None:
        return torch.cat([_upsampled(arguments, source, dtype) for source in operand.sources], operand.seam)
    tensor = tensor_of(arguments, operand.tensor)
    if operand.prologue is not None:
        tensor = narrow(apply(arguments, operand.prologue)[0], tensor.dtype).expand(tensor.shape)
    return tensor.to(dtype)


def finish(
    arguments: Sequence[Any], fused: Fused, sizes: Sequence[int], results: Sequence[Result], *values: torch.Tensor
) -> None:
    store(arguments, apply(arguments, fused, *values), sizes, results)


def store(
    arguments: Sequence[Any], values: Sequence[torch.Tensor], sizes: Sequence[int], results: Sequence[Result]
) -> None:
    outputs = []
    for value, result in zip(values, results, strict=True):
        if result.moments:
            variance, mean = torch.var_mean(value.expand(sizes), result.summed, correction=0, keepdim=True)
            outputs += [(result.tensor, variance), (result.mean, mean)]
        else:
            value = value.expand(sizes).sum(result.summed, keepdim=True) if result.summed else value
            outputs.append((result.tensor, narrow(value, result.tensor.dtype)))
    if len(results) > 1:  # one may be an operand itself, whose memory another is about to overwrite
        outputs = [(place, output.clone()) for place, output in outputs]
    for place, output in outputs:
        tensor_of(arguments, place).copy_(output)
