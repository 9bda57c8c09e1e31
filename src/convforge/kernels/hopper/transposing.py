"""Operands of 32 bits whose summed axis is the outer one. wgmma transposes only 16-bit operands itself.

A first operand is read into registers. A second is transposed where it lies, a square of 32 by 32 at a time.

Four lanes of a first operand hold four rows of the sum. Under TMA's swizzle these lie in different banks only if they
are every other row. So where both operands pass through here, each eight rows are summed in the order 0, 2, 4, 6,
1, 3, 5, 7.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...runtime.gluon import reshaped
from .pipeline import TRANSFORMERS

SIDE = gl.constexpr(32)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 32, 2))
_LANE_PER_COLUMN = gl.constexpr(gl.BlockedLayout([32, 1], [1, 32], [1, 1], [0, 1]))


@gluon.constexpr_function
def _fragments(rows: int, columns: int, warps: int) -> gl.DistributedLinearLayout:
    """The layout that `_evens_first` turns into that of a first operand."""
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    last_warp = 3 + warps.bit_length()
    registers, lanes = [across[3], down[0], *down[3:], *across[last_warp:]], [*down[1:3], *across[:3]]
    return gl.DistributedLinearLayout(registers, lanes, across[4:last_warp], [], [rows, columns])


@gluon.jit
def _evens_first(value: gl.tensor) -> gl.tensor:
    """The transpose, with its columns in the order of the sum."""
    rows: gl.constexpr = value.shape[0]
    return value.reshape(rows // 8, 4, 2, value.shape[1]).permute(3, 0, 2, 1).reshape(value.shape[1], rows)


@gluon.jit
def first_operand(matrix: gl.shared_memory_descriptor) -> gl.tensor:
    return _evens_first(matrix.load(_fragments(matrix.shape[0], matrix.shape[1], gl.num_warps())))


@gluon.jit
def _transpose(square: gl.shared_memory_descriptor, kept: gl.tensor, EVENS_FIRST: gl.constexpr) -> None:
    value = square.load(_LANE_PER_COLUMN)
    if kept is not None and kept != -1:
        rows = gl.arange(0, SIDE, gl.SliceLayout(1, _LANE_PER_COLUMN))[:, None]
        value = gl.where((kept >> rows) & 1 != 0, value, 0.0)
    square.store(_evens_first(value) if EVENS_FIRST else value.permute(1, 0))


@gluon.jit
def transpose_share(matrices: gl.tuple, me: gl.constexpr, kept: gl.tensor, EVENS_FIRST: gl.constexpr) -> None:
    """One warp's share of the squares. `kept` has a bit for each row that is not to be cleared, or is None."""
    squares = ()
    for i in gl.static_range(len(matrices)):
        for j in gl.static_range(matrices[i].shape[1] // SIDE):
            squares += (reshaped(matrices[i], [matrices[i].shape[1] // SIDE, SIDE, SIDE], _SWIZZLED).index(j),)
    for i in gl.static_range(me, len(squares), TRANSFORMERS):
        _transpose(squares[i], kept, EVENS_FIRST)
    hopper.fence_async_shared()


@gluon.jit
def second_operand(matrix: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """[rows of the sum, columns], once every square of the matrix has been transposed."""
    return reshaped(matrix, [matrix.shape[1], SIDE], _SWIZZLED).permute((1, 0))
