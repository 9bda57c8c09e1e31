"""Boxes of backward weight that pass the end of dy. There dy is zero but x may not be, and zero times NaN would reach
taps that never read it. So the spare warps clear those rows of x, ahead of the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...runtime.gluon import as_words, reshaped
from ..common import taps
from .pipeline import TRANSFORMERS, Config

_ROWS = gl.constexpr(16)  # that a warp clears at a time
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [16, 2], [1, 1], [0, 1]))  # a lane has one row, and so one mask


@gluon.jit
def in_dy(axes: gl.tuple, origin: gl.tuple, rows: gl.tensor) -> gl.tensor:
    """Along the axes that `origin` has."""
    offsets, inside = taps.box_offsets(axes, rows), True
    for i in gl.static_range(1, len(origin)):
        inside &= origin[i] + offsets[i] < axes[i].length
    return inside


@gluon.jit
def _crosses(axes: gl.tuple, origin: gl.tuple) -> gl.tensor:
    found = False
    for i in gl.static_range(1, len(origin)):
        found |= origin[i] + (1 << axes[i].log_box) > axes[i].length
    return found


@gluon.jit
def _clear(
    axes: gl.tuple, origin: gl.tuple, ring: gl.shared_memory_descriptor, slot: gl.tensor, first: gl.tensor, C: Config
) -> None:
    """Chunks lie one after another, and the swizzle moves nothing between rows."""
    count: gl.constexpr = ring.shape[1] * ring.shape[2] // (_ROWS * C.slice_width)  # in one matrix
    pieces = reshaped(ring, [ring.shape[0] * count, _ROWS, C.slice_width], ring.layout)
    for turn in range(first, C.slabs * count, TRANSFORMERS):
        piece = as_words(pieces.index(slot * C.slabs * count + turn))
        rows = (turn * _ROWS & (C.slab_rows - 1)) + gl.arange(0, _ROWS, gl.SliceLayout(1, _LAYOUT))[:, None]
        piece.store(gl.where(in_dy(axes, origin, rows), piece.load(_LAYOUT), 0))


@gluon.jit
def clear_share(axes: gl.tuple, origin: gl.tuple, ring: gl.tuple, slot: gl.tensor, share: gl.tensor, C: Config) -> None:
    """One warp's `share` of a slot of 16-bit elements."""
    if _crosses(axes, origin):
        for i in gl.static_range(len(ring)):
            _clear(axes, origin, ring[i], slot, (share + i) % TRANSFORMERS, C)
        hopper.fence_async_shared()
