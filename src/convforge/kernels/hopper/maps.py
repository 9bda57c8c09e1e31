"""Tensor maps over a problem's tensors, and TMA's conditions for making one."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...problem import dtypes
from ...problem.conv import ConvProblem
from ...problem.geometry import Direction
from ...problem.strided import VECTOR_BYTES, Strided
from ...runtime.steps import Pointer, TensorMap
from ..common.arguments import CHANNELS
from ..common.boxes import Cover, Limits, nested
from ..common.planes import PIXELS, is_pointwise
from ..common.staging import repeats_input
from ..family import cdiv, next_power_of_2

LIMITS = Limits(extent=256, step=8)
_MAX_STRIDE_BYTES = 2**40
_MAX_SOURCES = 8  # whose maps fit among a kernel's parameters


@functools.lru_cache(maxsize=64)  # every tile asks
def _addressable(tensor: Strided, inner: int) -> bool:
    strides = [s for axis, s in enumerate(tensor.strides) if axis != inner and tensor.sizes[axis] > 1]
    return (
        tensor.contiguous_along(inner)
        and tensor.vector_bytes(inner) == VECTOR_BYTES
        and all(0 < stride * tensor.dtype.itemsize < _MAX_STRIDE_BYTES for stride in strides)
    )


def side_by_side(tensor: Strided) -> bool:
    """Whether one axis of a map can take the channels of all groups."""
    return tensor.sizes[0] == 1 or tensor.strides[0] == tensor.sizes[CHANNELS]


def unshared(tensor: Strided) -> Strided:
    """An image that all groups share is mapped once."""
    return tensor if tensor.strides[0] else replace(tensor, sizes=(1, *tensor.sizes[1:]))


def reads_image(tensor: Strided) -> bool:
    """A map has at most five axes, so a volume has none to spare for its groups."""
    return _addressable(tensor, CHANNELS) and (side_by_side(tensor) or len(tensor.sizes) < 6)


def reads_plane(problem: ConvProblem) -> bool:
    """Whether a pointwise layer's one image is channels-first. wgmma transposes it, if it has 16 bits."""
    tensor = unshared(problem.a.tensor)
    lone = tensor.sizes[:2] == (1, 1) and len(problem.window) == 1 and is_pointwise(problem)
    return lone and tensor.dtype.itemsize == 2 and not reads_image(tensor) and _addressable(tensor, PIXELS)


def reads_sources(problem: ConvProblem) -> bool:
    """A box lies in one source, so it is one position long across a seam, which the last axis cannot afford."""
    a, plain = problem.a, problem.groups == 1 and not repeats_input(problem)
    mapped = all(max(source.repeats) == 1 for source in a.sources) and all(map(reads_image, (a.tensor, *a.tensors)))
    return plain and mapped and len(a.sources) <= _MAX_SOURCES and a.seam != len(problem.sizes) - 1


def takes_prologue(problem: ConvProblem) -> bool:
    """Whether the image's can be applied to each box in the ring. TMA would round fp32 before it."""
    if problem.a.prologue is None or problem.direction is Direction.BACKWARD_WEIGHT or problem.dtype not in dtypes.HALF:
        return False
    plain = problem.groups == 1 and not repeats_input(problem) and reads_image(problem.a.tensor)
    return plain and not any(any(operand.strides[3:]) for operand in problem.a.tensors[1:])


def copies(problem: ConvProblem, pixels: int) -> int:
    """That move a strided box of so many. An image fills its tile along other axes, but a signal may have none."""
    first, *others = [axis.stride for axis in problem.window if max(axis.filter, axis.stride) > 1] or [1]
    return 1 if others or first > LIMITS.step else next_power_of_2(cdiv(pixels * first, LIMITS.extent))


def writes_image(tensor: Strided) -> bool:
    """A store runs on to the next 16 bytes, so rows must end on them."""
    size = tensor.dtype.itemsize
    movable = size <= 4 and tensor.dtype != torch.bool
    return movable and reads_image(tensor) and tensor.sizes[CHANNELS] * size % VECTOR_BYTES == 0


def filter_axis(tensor: Strided) -> int | None:
    """The channel axis along which TMA can read a filter. Nothing transposes operands of 8 bits."""
    axes = (CHANNELS, 1) if tensor.dtype.itemsize > 1 else (CHANNELS,)
    return next((axis for axis in axes if _addressable(tensor, axis) and _tap_axis(tensor)[1] < 2**31), None)


def needs_staging(problem: ConvProblem) -> tuple[bool, bool]:
    """For each factor, under a tile that leaves its slots as TMA filled them."""
    a, b = problem.a, problem.b
    if problem.direction is Direction.BACKWARD_WEIGHT:
        direct = reads_image(a.tensor), reads_image(b.tensor)
    else:
        direct = reads_image(unshared(a.tensor)) or reads_plane(problem), filter_axis(b.tensor) is not None
    return a.prologue is not None or not direct[0], b.prologue is not None or not direct[1]


def _tap_axis(tensor: Strided) -> tuple[int, int]:
    """The stride and length of one axis on which every tap lies."""
    unit = math.gcd(*tensor.strides[3:]) or VECTOR_BYTES
    return unit, 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.sizes[3:], tensor.strides[3:], strict=True)
    ) // unit


def tap_strides(tensor: Strided) -> tuple[int, ...]:
    return tuple(stride // _tap_axis(tensor)[0] for stride in tensor.strides[3:])


def pointer(tensor: Strided) -> Pointer:
    return Pointer(tensor.slot, tensor.offset, tensor.dtype, tensor.alignment)


def _map(
    tensor: Strided, axes: Sequence[tuple[int, int]], box: Sequence[int], steps: Sequence[int], tf32: bool
) -> TensorMap:
    """`axes` holds lengths and strides, outermost first."""
    return TensorMap(
        pointer(tensor),
        sizes=tuple(size for size, _ in axes),
        strides=(*(stride or VECTOR_BYTES for _, stride in axes[:-1]), 1),
        box=tuple(box),
        steps=tuple(step if extent > 1 else 1 for step, extent in zip(steps, box, strict=True)),
        block=(*(1 for _ in box[2:]), math.prod(box[:-1]), box[-1]),
        round_to_tf32=tf32,
    )


def image(
    tensor: Strided, cover: Cover, steps: Sequence[int], channels: int, tf32: bool = False, clipped: bool = False
) -> TensorMap:
    """Copies a box of pixels, `steps` apart, by `channels`. A `clipped` box stays in its group."""
    groups, _, depth, *_ = tensor.sizes
    clipped |= not side_by_side(tensor)
    inner = (1, *range(3, len(tensor.sizes)))
    axes = [(tensor.sizes[inner[i]], tensor.strides[inner[i]]) for i in cover.order]
    axes += [(groups, tensor.strides[0]), (depth, 1)] if clipped else [(groups * depth, 1)]
    box, steps = ([each[i] for i in cover.order] + [1] * clipped for each in (cover.box, steps))
    return _map(tensor, axes, (*box, channels), (*steps, 1), tf32)


def source(tensor: Strided, cover: Cover, channels: int, tf32: bool = False) -> TensorMap:
    """Copies what a box reads at one step."""
    plain = image(tensor, cover, [sweep.step for sweep in cover.sweeps], channels, tf32)
    halos = nested(cover.halo)
    slab = (*plain.block[:-2], plain.block[-2] // math.prod(each.box for each in halos), channels)
    return replace(plain, box=(*(each.slabs for each in halos), *plain.box[len(halos) :]), block=slab)


def plane(tensor: Strided, pixels: int, channels: int) -> TensorMap:
    """Copies so many `channels` by `pixels`."""
    axes = [(tensor.sizes[axis], tensor.strides[axis]) for axis in (CHANNELS, PIXELS)]
    return _map(tensor, axes, (channels, pixels), (1, 1), False)


def filters(tensor: Strided, width: int, depth: int, tf32: bool) -> TensorMap:
    """Copies one tap's `width` result channels by `depth` summed channels."""
    unit, taps = _tap_axis(tensor)
    order, box = ((1, CHANNELS), (width, depth)) if filter_axis(tensor) == CHANNELS else ((CHANNELS, 1), (depth, width))
    axes = [(tensor.sizes[0], tensor.strides[0]), (taps, unit), *((tensor.sizes[i], tensor.strides[i]) for i in order)]
    return _map(tensor, axes, (1, 1, *box), (1, 1, 1, 1), tf32)
