"""A run of bands in shared memory, for a tile of one group whose filter has several chunks.

Side by side they make one matrix, [run x block] by [window], and on Hopper one wgmma serves them all.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...runtime.gluon import copy_async, sync_warps
from ..common.access import View
from ..common.fragments import accumulator_layout, grid, in_slices, in_vectors, joined, shuffle


@gluon.jit
def send(slot: gl.shared_memory_descriptor, bands: View, first: gl.tensor, ROWS: gl.constexpr) -> None:
    """It joins the next group of copies."""
    rows, terms = grid(slot.shape[0], slot.shape[1], in_vectors(slot.shape[1], 8))
    start = bands.pointer + first.to(gl.int64) * bands.strides[0]
    copy_async(slot, start + rows * slot.shape[1] + terms, rows < ROWS)


@gluon.jit
def _operand(left: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    matrix = shuffle(left.reshape(left.shape[1], left.shape[2]))
    return gl.convert_layout(matrix, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def _like(value: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(value.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def multiply_each(left: gl.tensor, slot: gl.shared_memory_descriptor, sums: gl.tuple, fresh: gl.tensor) -> gl.tuple:
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    n: gl.constexpr = sums[0].shape[2]
    left, grown = _operand(left, layout), ()
    for i in gl.static_range(len(sums) - 1, -1, -1):  # each may take the registers that the last has left
        band = slot.slice(i * n, n).permute((1, 0)).load(gl.DotOperandLayout(1, layout, 2))
        total = gl.convert_layout(sums[i].reshape(left.shape[0], n), layout, assert_trivial=True)
        grown = (_like(mma_v2(left, band, total), sums[i]),) + grown
    return grown


@gluon.jit
def multiply_all(left: gl.tensor, slot: gl.shared_memory_descriptor, sums: gl.tuple, fresh: gl.tensor) -> gl.tuple:
    """wgmma reads through another proxy, which sees `fresh` bands only after a fence."""
    layout: gl.constexpr = accumulator_layout(4, slot.shape[0])
    n: gl.constexpr = sums[0].shape[2]
    if fresh:
        hopper.fence_async_shared()
        sync_warps()
    parts = [each.reshape(left.shape[1], n) for each in sums]
    for _ in gl.static_range(len(sums), slot.shape[0] // n):
        parts += (parts[0],)
    total = gl.convert_layout(joined(parts, 1), layout, assert_trivial=True)
    total = hopper.warpgroup_mma(_operand(left, layout), slot.permute((1, 0)), total)
    return [_like(each, sums[0]) for each in in_slices(total, n)[: len(sums)]]
