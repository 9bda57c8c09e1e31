"""Primitives of a fusion that are more than one Triton operation."""

import triton
import triton.language as tl

from ...runtime.libdevice import functions

libdevice = functions()


@triton.jit
def from_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype.is_floating():
        value = bits.to(tl.int64 if dtype == tl.float64 else tl.int32).to(dtype, bitcast=True)
    else:
        value = bits.to(dtype)
    return value


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, as PyTorch's is: `round(x / scale)` depends on it. Triton's fp32 `/` is not."""
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def sqrt(value: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(value) if value.dtype == tl.float32 else tl.sqrt(value)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def relu(value: tl.tensor) -> tl.tensor:
    return tl.maximum(value, tl.cast(0, value.dtype), tl.PropagateNan.ALL)


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float32:  # as accurate, in a third of the instructions, but it flushes results under 1e-38
        result = libdevice.fast_dividef(tl.where(True, 1.0, value), 1.0 + libdevice.fast_expf(value * -1.0))
    else:
        result = 1.0 / (1.0 + tl.exp(value * -1.0))
    return result
