"""A tensor as kernels see it: one of the call's buffers, plus sizes and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

WORKSPACE = -1  # the slot of the call's scratch buffer
VECTOR_BYTES = 16  # the widest load, and the alignment that TMA needs
SECTOR_BYTES = 32  # the unit in which the caches move memory
LINE_BYTES = 128  # and that in which they keep it


@dataclass(frozen=True)
class Strided:
    slot: int  # position among the call's arguments
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 on an axis of length 1
    offset: int = 0  # in bytes
    alignment: int = VECTOR_BYTES  # of the first element, in bytes

    def __post_init__(self) -> None:
        strides = [stride if size > 1 else 0 for size, stride in zip(self.sizes, self.strides, strict=True)]
        object.__setattr__(self, "strides", tuple(strides))

    @cached_property
    def span(self) -> int:
        """Elements from the first to the last, inclusive."""
        return extent(self.sizes, self.strides)

    @cached_property
    def bytes(self) -> int:
        """Size of the distinct elements."""
        sizes = (size if stride else min(size, 1) for size, stride in zip(self.sizes, self.strides, strict=True))
        return min(math.prod(sizes), self.span) * self.dtype.itemsize

    def contiguous_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.sizes[axis] == 1

    def vector_bytes(self, axis: int) -> int:
        """The alignment shared by the starts of all lines along `axis`."""
        others = (stride * self.dtype.itemsize for i, stride in enumerate(self.strides) if i != axis)
        return math.gcd(self.alignment, *others)

    def permuted(self, order: Sequence[int]) -> "Strided":
        return replace(self, sizes=tuple(self.sizes[i] for i in order), strides=tuple(self.strides[i] for i in order))


def extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def dense_strides(sizes: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides of a tensor without gaps whose axes lie in `order`, outermost first."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(range(len(sizes)) if order is None else order):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return tuple(strides)


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Axes from the outermost to the innermost; those that do not move come first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -(strides[axis] or math.inf)))
