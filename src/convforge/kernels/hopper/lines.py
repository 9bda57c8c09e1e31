"""Store a slice of a channels-first result. A thread holds a few channels of a few pixels, and would write an element
at a time, so the slice is transposed through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common import taps
from ..common.access import View, address
from ..common.formats import encode
from ..common.fragments import grid


@gluon.constexpr_function
def _along_rows(rows: int, vector: int, warps: int) -> gl.BlockedLayout:
    lanes = min(rows // vector, 32)
    return gl.BlockedLayout([vector, 1], [lanes, 32 // lanes], [1, warps], [0, 1])


@gluon.jit
def buffer_for(view: View, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, view.dtype.primitive_bitwidth, 2)
    return gl.allocate_shared_memory(view.dtype, [COLUMNS, ROWS], layout)


@gluon.jit
def store(
    view: View,
    value: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    axes: gl.tuple,
    tile: taps.Tile,
    first: gl.tensor,
    width: gl.tensor,
) -> None:
    """From the column `first` on. The box and the result must be whole vectors long on their last axis."""
    size: gl.constexpr = view.dtype.primitive_bitwidth // 8
    vector: gl.constexpr = 16 // size
    layout: gl.constexpr = _along_rows(value.shape[0], vector, gl.num_warps())
    buffer.permute((1, 0)).store(encode(value, view.dtype, view.dtype))
    rows, columns = grid(value.shape[0], value.shape[1], layout)
    index, inside, _ = taps.place(axes, tile, rows // vector * vector, first + columns, width, 0)
    start, mask = address(view, index, inside)
    gl.store(gl.multiple_of(start + rows % vector, [16, size]), buffer.permute((1, 0)).load(layout), mask)
