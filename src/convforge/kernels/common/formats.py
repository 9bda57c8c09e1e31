"""Conversions between stored and computed numbers.

Where Triton cannot convert a type as we promise (fp8 before Hopper, bf16 in the interpreter), the
tensor is passed as integers and converted here with bit operations.
"""

import triton
import triton.language as tl

from ...runtime.device import interpreting

_INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def clamp(value: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """NaN passes through."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def round_half_even(value: tl.tensor) -> tl.tensor:
    # From this size on floats are integers, so adding it rounds the fraction away.
    whole: tl.constexpr = 2.0**52 if value.dtype == tl.float64 else 2.0**23
    size = tl.abs(value)
    rounded = size + whole - whole
    return tl.where((size < whole) & (size > 0), tl.where(value < 0, rounded * -1.0, rounded), value)


@triton.jit
def round_mantissa(value: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Round fp32 to nearest even at `bits` of mantissa, keeping its exponent range: bf16 and TF32."""
    dropped: tl.constexpr = 23 - bits
    raw = value.to(tl.int32, bitcast=True)
    raw = (raw + ((raw >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
    return tl.where(value == value, raw.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def round_to_grid(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest value with the precision of a narrow float, as fp32. fp8's range is left to the caller."""
    if dtype == tl.float16:
        rounded = value.to(tl.float16).to(tl.float32)
    elif dtype == tl.bfloat16:
        rounded = round_mantissa(value, 7) if _INTERPRETED else value.to(tl.bfloat16).to(tl.float32)
    else:
        bits: tl.constexpr = 3 if dtype == tl.float8e4nv else 2
        smallest_normal: tl.constexpr = 2.0**-6 if dtype == tl.float8e4nv else 2.0**-14
        subnormal = round_half_even(value * (2.0**bits / smallest_normal)) * (smallest_normal / 2.0**bits)
        rounded = tl.where(tl.abs(value) < smallest_normal, subnormal, round_mantissa(value, bits))
    return rounded


@triton.jit
def decode(raw: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The exact value of stored bits, in a type that `tl.dot` takes."""
    if raw.dtype == dtype:
        value = raw
    elif dtype == tl.int1:
        value = raw != 0
    elif dtype == tl.bfloat16:
        value = (raw.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif dtype == tl.float8e5:
        value = (raw.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:  # e4m3 is fp16 with a bias smaller by 8 and a single NaN
        tl.static_assert(dtype == tl.float8e4nv)
        wide = raw.to(tl.uint16)
        bits = tl.where((wide & 0x7F) == 0x7F, 0x7E00, ((wide & 0x80) << 8) | ((wide & 0x7F) << 7))
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return value


@triton.jit
def _saturate(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round half to even and clamp to an integer type. NaN gives 0."""
    width: tl.constexpr = dtype.primitive_bitwidth
    low: tl.constexpr = 0 if dtype == tl.uint8 else -(2 ** (width - 1))
    high: tl.constexpr = low + 2**width - 1
    if value.dtype.is_floating():
        if width <= 16 and value.dtype == tl.float32:
            # After this addition the low bits are the rounded integer; a conversion runs at a quarter of the rate.
            bounded = tl.minimum(tl.maximum(tl.where(value == value, value, 0.0), 1.0 * low), 1.0 * high)
            result = (bounded + 1.5 * 2**23).to(tl.int32, bitcast=True)
        else:
            whole = round_half_even(value)
            beyond: tl.constexpr = 1.0 + high  # unlike `high`, exact as a float
            inner = tl.where((whole >= 1.0 * low) & (whole < beyond), whole, 0.0).to(dtype)
            result = tl.where(whole >= beyond, high, tl.where(whole < 1.0 * low, low, inner))
    elif width == 64:
        result = value
    else:
        result = clamp(value.to(tl.int64 if value.dtype == tl.int64 else tl.int32), low, high)
    return result.to(dtype)


@triton.jit
def encode(value: tl.tensor, dtype: tl.constexpr, stored: tl.constexpr) -> tl.tensor:
    """Round once to `dtype`, held as `stored`. Integers and fp8 saturate."""
    if value.dtype == stored and dtype == stored:
        raw = value
    elif dtype == tl.int1:
        raw = (value != 0).to(stored)
    elif dtype.is_int():
        raw = _saturate(value, dtype)
    elif dtype == tl.float64:
        raw = value.to(tl.float64)
    elif dtype == stored:  # Hopper's conversion to fp8 saturates
        raw = value.to(tl.float32).to(dtype)
    elif dtype == tl.bfloat16:
        raw = (round_mantissa(value.to(tl.float32), 7).to(tl.int32, bitcast=True) >> 16).to(stored)
    else:
        largest: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 57344.0
        exact = round_to_grid(clamp(value.to(tl.float32), -largest, largest), dtype)
        if dtype == tl.float8e4nv:
            half = (exact / 256.0).to(tl.float16).to(tl.uint16, bitcast=True)
            bits = ((half >> 8) & 0x80) | ((half >> 7) & 0x7F)
        else:
            bits = exact.to(tl.float16).to(tl.uint16, bitcast=True) >> 8
        raw = tl.where(exact == exact, bits, 0x7F).to(stored)
    return raw
