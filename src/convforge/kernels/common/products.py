"""The matrix product of the plain Triton families."""

import torch
import triton
import triton.language as tl

from ...problem.conv import ConvProblem
from ...runtime.device import Device
from .emit import TRITON_TYPES
from .formats import round_mantissa


def uses_tf32(problem: ConvProblem, device: Device) -> bool:
    return problem.tf32 and device.has_tf32


def constants(problem: ConvProblem, device: Device) -> tuple[tl.constexpr, ...]:
    """ACCUMULATOR, TF32 and OVERLAP, with which these kernels' arguments end."""
    values = (TRITON_TYPES[problem.accumulator], uses_tf32(problem, device), device.overlaps_launches)
    return tuple(map(tl.constexpr, values))


def stages(problem: ConvProblem, device: Device, stage_bytes: int) -> int:
    """Of Triton's pipeline, such that two programs fit a processor. Each extra operand would get buffers too."""
    if len(problem.factors) > 2:
        return 1
    return 2 if device.backend == "hip" else min(max(device.shared_bytes // 2 // stage_bytes, 2), 4)


def needs_plain_operands(problem: ConvProblem) -> bool:
    """Triton cannot compile an fp64 product whose operand comes from a narrower load, as a prologue's may."""
    return problem.dtype == torch.float64


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if TF32:  # tensor cores would truncate, which biases the sum
        a, b = round_mantissa(a, 10), round_mantissa(b, 10)
    if a.dtype.is_fp8():  # exact, and summed with all of fp32's bits
        a, b = a.to(tl.float16), b.to(tl.float16)
    return tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee", out_dtype=total.dtype)
