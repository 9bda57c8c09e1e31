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


def on_fma_units(problem: ConvProblem, device: Device) -> bool:
    wide = problem.dtype == torch.float64 or (problem.dtype == torch.float32 and not uses_tf32(problem, device))
    return wide or not device.has_tensor_cores


def constants(problem: ConvProblem, device: Device) -> tuple[tl.constexpr, ...]:
    """ACCUMULATOR, FACTORS and OVERLAP, with which these kernels' arguments end."""
    factors = "tf32" if uses_tf32(problem, device) else "stored"
    factors = "fp32" if problem.dtype == torch.int8 and not device.has_tensor_cores else factors
    return tuple(map(tl.constexpr, (TRITON_TYPES[problem.accumulator], factors, device.overlaps_launches)))


def stages(problem: ConvProblem, device: Device, stage_bytes: int, room: int | None = None, most: int = 4) -> int:
    """Of Triton's pipeline, such that two programs fit a processor. Each extra operand would get buffers too."""
    if len(problem.factors) > 2:
        return 1
    buffers = min(device.shared_bytes // 2, room or device.shared_bytes) // stage_bytes
    in_registers = device.backend == "cuda" and (device.has_mma_sync or not device.has_tensor_cores)  # as one stage is
    return 2 if device.backend == "hip" else min(max(buffers + in_registers, 2), most)


def needs_plain_operands(problem: ConvProblem) -> bool:
    """Triton cannot compile an fp64 product whose operand comes from a narrower load, as a prologue's may."""
    return problem.dtype == torch.float64


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    """`FACTORS` is the type in which they are multiplied."""
    if FACTORS == "tf32":  # tensor cores would truncate, which biases the sum
        a, b = round_mantissa(a, 10), round_mantissa(b, 10)
    if a.dtype.is_fp8():  # exact, and summed with all of fp32's bits
        a, b = a.to(tl.float16), b.to(tl.float16)
    if FACTORS == "fp32":  # Triton has no int8 product for the FMA units, and one step's sum is exact in fp32
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee").to(total.dtype)
    else:
        total = tl.dot(a, b, total, input_precision="tf32" if FACTORS == "tf32" else "ieee", out_dtype=total.dtype)
    return total


@triton.jit
def shuffled(column: tl.tensor) -> tl.tensor:
    """Where `fragments.shuffle` moves it."""
    return column & ~30 | (column & 6) << 2 | (column & 24) >> 2
