"""Build the arguments that `access` reads. What is a constant here costs a compile, so sizes never are."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl

from ...problem import dtypes
from ...problem.conv import Operand
from ...problem.expression import Fused
from ...problem.strided import VECTOR_BYTES, Strided
from ...problem.window import Axis
from ...runtime.compiler import LANES_ALONG_COLUMNS
from ...runtime.device import Device
from ...runtime.steps import Bits, Integer, Pointer
from .access import Border, Divisor, Hook, Target, View
from .emit import TRITON_TYPES, emit

GROUPS = 0  # the outermost axis of every convolution tensor
CHANNELS = 2  # the inner axis of every convolution tensor whose length is the layer's, not the image's


def channels_last(rank: int) -> tuple[int, ...]:
    """The order of a tensor's axes, with the groups outermost."""
    return (GROUPS, 1, *range(3, rank), CHANNELS)


def image_order(rank: int, last: bool = True) -> tuple[int, ...]:
    """Of the axes of an image that lies as in PyTorch, outermost first: channels-last, or channels-first."""
    return (1, *range(3, rank), GROUPS, CHANNELS) if last else (1, GROUPS, CHANNELS, *range(3, rank))


def stored_type(dtype: torch.dtype, device: Device) -> torch.dtype:
    """The type that a pointer is given; see `formats`."""
    if dtype == torch.bool or (dtype in dtypes.FP8 and not device.has_fp8):
        return torch.uint8
    return torch.int16 if dtype == torch.bfloat16 and device.backend == "interpreter" else dtype


def view(tensor: Strided, device: Device, vector_axis: int | None, broadcast: bool = False) -> View:
    """Tell the compiler enough to vectorise along `vector_axis`, and nothing of the other strides."""
    wide = tensor.span >= 2**31
    alignment = tensor.dtype.itemsize
    if vector_axis is not None and tensor.strides[vector_axis] == 1:
        alignment = tensor.vector_bytes(vector_axis)

    def stride(axis: int, value: int) -> Integer | tl.constexpr | None:
        if broadcast and value == 0:
            return None
        if axis == vector_axis and value == 1:
            return tl.constexpr(1)
        return Integer(value, alignment // tensor.dtype.itemsize, wide)

    turned = LANES_ALONG_COLUMNS and alignment == tensor.dtype.itemsize
    pointer = Pointer(tensor.slot, tensor.offset, stored_type(tensor.dtype, device), alignment)
    strides = tuple(stride(axis, value) for axis, value in enumerate(tensor.strides))
    return View(pointer, strides, *map(tl.constexpr, (TRITON_TYPES[tensor.dtype], wide, turned, False)))


def target(
    tensor: Strided, device: Device, vector_axis: int | None, folds: Sequence[bool] = (False, False), plane: int = 0
) -> Target:
    first = view(tensor, device, vector_axis)
    lanes = first.pointer.alignment // tensor.dtype.itemsize
    offset = Integer(plane, lanes, wide=True) if plane else None
    return Target(first, tl.constexpr(folds[0]), tl.constexpr(folds[1]), offset)


def unaligned(view: View) -> View:
    """The same view with no promise of alignment."""
    strides = tuple(replace(s, multiple_of=1) if isinstance(s, Integer) else s for s in view.strides)
    pointer = replace(view.pointer, alignment=view.pointer.dtype.itemsize)
    turned = tl.constexpr(LANES_ALONG_COLUMNS)
    return view._replace(pointer=pointer, strides=strides, turned=turned, apart=turned)


def hook(fused: Fused, views: tuple[View | None, ...]) -> Hook:
    widens = any(operand.dtype != fused.expression.nodes[0].dtype for operand in fused.operands)
    function = None if fused.expression.is_identity and not widens else tl.constexpr(emit(fused.expression))
    return Hook(function, views, tuple(Bits(scalar.slot, scalar.dtype.itemsize == 8) for scalar in fused.scalars))


def epilogue_hook(fused: Fused, device: Device, vector_axis: int | None = CHANNELS) -> Hook:
    return hook(fused, tuple(view(operand, device, vector_axis, broadcast=True) for operand in fused.operands))


def factor_hook(factor: Operand, device: Device, vector_axis: int | None = CHANNELS, aligned: bool = True) -> Hook:
    """Reads a factor of the product through its prologue, if it has one."""
    first = view(factor.tensor, device, vector_axis)
    if not aligned:  # along an image's axis, alignment changes with its size and would cost compiles
        first, vector_axis = unaligned(first), None
    if factor.prologue is None:
        return Hook(None, (first,), ())
    extras = (view(extra, device, vector_axis, broadcast=True) for extra in factor.prologue.operands[1:])
    return hook(factor.prologue, (first, *extras))


def vector_length(length: int) -> Integer:
    """A length that masks a vectorised axis: the mask must be known to be even across a vector."""
    return Integer(length, math.gcd(length, VECTOR_BYTES), wide=length >= 2**31)


def divisor(value: int, wide: bool = False) -> Divisor:
    if wide:
        return Divisor(Integer(value, wide=True), None, None)
    shift = (value - 1).bit_length()
    magic = 2**32 * (2**shift - value) // value + 1  # Granlund and Montgomery's round-up method
    return Divisor(value, magic - 2**32 if magic >= 2**31 else magic, shift)


def border(axis: Axis) -> Border | None:
    return None if axis.mode == "zeros" else Border(axis.left, axis.input, tl.constexpr(axis.mode))
