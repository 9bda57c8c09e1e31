"""Which products a lane makes, worked out in Python so that the kernel only follows a table.

Along each axis a lane has a patch of results and takes the filter a chunk of taps at a time. Within
one chunk everything is unrolled, and each source is loaded once for all the products that use it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...problem.window import Axis
from ..family import cdiv

_MAX_CHUNK = 16


class Walk(NamedTuple):
    """One axis. Going backward, a "phased" or "dilated" lane finds at run time which taps reach its one result."""

    kind: str  # those two, "forward" or "backward"
    filter: int
    stride: int
    dilation: int
    left: int
    patch: int
    spacing: int  # between the results of a patch
    chunk: int
    chunks: int

    def blocks(self, length: int) -> int:
        return cdiv(length, self.patch * self.spacing) * self.spacing

    def source(self, result: int, tap: int) -> int | None:
        """Its offset from the origin of the patch and the chunk, if the tap reaches the result."""
        if self.kind == "forward":
            return result * self.spacing * self.stride + tap * self.dilation - self.left
        if self.kind != "backward":
            return 0
        offset, rest = divmod(result * self.spacing + self.left - tap * self.dilation, self.stride)
        return None if rest else offset


def walk(axis: Axis, backward: bool, patch: int, unrolled: bool) -> Walk:
    """Going backward, `patch` is rounded up to whole strides."""
    window = (axis.filter, axis.stride, axis.dilation, axis.left)
    if backward and axis.stride > 1 and not unrolled:
        if axis.dilation > 1:
            return Walk("dilated", *window, 1, 1, 1, axis.filter)
        return Walk("phased", *window, 1, 1, 1, cdiv(axis.filter, axis.stride))
    whole = axis.stride if backward else 1
    chunk = axis.filter if unrolled else 1
    if chunk > _MAX_CHUNK:
        chunk = cdiv(cdiv(chunk, cdiv(chunk, _MAX_CHUNK)), whole) * whole
    # Results a dilation apart share their sources.
    spacing = axis.dilation if axis.stride == 1 and patch > 1 else 1
    kind = "backward" if backward else "forward"
    return Walk(kind, *window, cdiv(patch, whole) * whole, spacing, chunk, cdiv(axis.filter, chunk))


class Stencil(NamedTuple):
    """The first three hold offsets along every axis."""

    results: tuple[tuple[int, ...], ...]
    taps: tuple[tuple[int, ...], ...]
    sources: tuple[tuple[int, ...], ...]
    products: tuple[tuple[int, ...], ...]  # for each result and tap, the number of its source, or -1


def stencil(walks: Sequence[Walk]) -> Stencil:
    results = list(itertools.product(*(range(each.patch) for each in walks)))
    taps = list(itertools.product(*(range(each.chunk) for each in walks)))
    table = [[tuple(map(Walk.source, walks, result, tap)) for tap in taps] for result in results]
    sources: list = sorted({source for row in table for source in row if None not in source})
    return Stencil(
        tuple(tuple(j * each.spacing for j, each in zip(result, walks, strict=True)) for result in results),
        tuple(taps),
        tuple(sources),
        tuple(tuple(-1 if None in source else sources.index(source) for source in row) for row in table),
    )


def size(walks: Sequence[Walk]) -> int:
    """An upper bound on the products of a stencil, without making it."""
    return math.prod(each.patch * each.chunk for each in walks)
