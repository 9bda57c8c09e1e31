"""The epilogues that are benchmarked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..fusion.binding import fuse
from ..problem import dtypes
from ..problem.geometry import Role
from ..reference import check
from .layers import Layer, random_tensor


class Epilogue(NamedTuple):
    label: str
    fn: Callable[..., Any]
    vectors: int = 0  # operands with a value for each channel
    images: int = 0  # operands of the result's size

    def operands(self, layer: Layer, device: Any) -> list[torch.Tensor]:
        shape = (layer.case.k, *[1] * len(layer.case.input))
        if self is REQUANTIZE:  # brings the sums into the range of the operands' type
            size = layer.case.terms("forward") ** -0.5 / (128 if layer.dtype == torch.int8 else 1)
            return [(torch.rand(shape, device=device) + 0.5) * size]
        vectors = [random_tensor(shape, layer.dtype, device) for _ in range(self.vectors)]
        return vectors + [layer.tensor(Role.Y, device) for _ in range(self.images)]

    def inside(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """`call` as a function of the two factors and the operands."""
        return lambda a, b, *rest, **more: call(a, b, epilogue=fuse(self.fn, *rest), out_dtype=a.dtype, **more)

    def verify(self, layer: Layer, result: Any, total: torch.Tensor, *operands: torch.Tensor) -> None:
        expected = self.fn(total.float() if layer.dtype == torch.int8 else total, *operands)
        if isinstance(result, tuple):
            check(result[1:], expected[1:], terms=layer.case.terms("forward") + layer.case.terms("backward_weight"))
            result, expected = result[0], expected[0]
        layer.verify(result, expected.round().clamp(-128, 127) if result.dtype == torch.int8 else expected)


def _residual_relu(y: torch.Tensor, bias: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
    return F.relu(y + bias + skip)


def _affine_silu(y: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
    return F.silu(y * scale + shift) + skip


def _statistics(y: torch.Tensor) -> tuple[torch.Tensor, ...]:
    axes, wide = (0, *range(2, y.dim())), y.to(dtypes.accumulator(y.dtype))
    return y, wide.sum(axes), (wide * wide).sum(axes)


PLAIN = Epilogue("none", lambda y: y)
REQUANTIZE = Epilogue("scale each channel", torch.mul, 1)
RESIDUAL = Epilogue("bias + residual + ReLU", _residual_relu, 1, 1)
AFFINE = Epilogue("scale + shift + SiLU + residual", _affine_silu, 2, 1)
STATISTICS = Epilogue("result + sum + sum of squares", _statistics)

FUSED = (RESIDUAL, AFFINE, STATISTICS)
QUANTIZED = {"fp16": PLAIN, "int8": REQUANTIZE, "fp8": REQUANTIZE}
