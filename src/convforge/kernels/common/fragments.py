"""Rearrangements of a tensor core's operands and sums, in Gluon, under which each thread keeps its own registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def accumulator_layout(warps: int, width: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Of wgmma's sums, whose operands have so many `bits`."""
    columns = min(width, 128) if bits == 8 else width  # Triton's int8 wgmma stops short of 256
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def operand_layout(warps: int, width: int, bits: int = 16) -> gl.DotOperandLayout:
    """Of its first operand, in registers."""
    return gl.DotOperandLayout(0, accumulator_layout(warps, width, bits), 32 // bits)


@gluon.constexpr_function
def in_vectors(columns: int, vector: int) -> gl.BlockedLayout:
    """Of four warps, whose lanes follow the rows of a matrix."""
    return gl.BlockedLayout([1, vector], [32 * vector // columns, columns // vector], [4, 1], [1, 0])


@gluon.jit
def grid(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def shuffle(matrix: gl.tensor) -> gl.tensor:
    """Of 32 columns, a thread's four pairs become neighbours, and so one vector. It is its own inverse."""
    pairs = matrix.reshape(matrix.shape[0], matrix.shape[1] // 32, 4, 4, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(matrix.shape)


@gluon.jit
def in_slices(matrix: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    if matrix.shape[1] == WIDTH:
        parts = (matrix,)
    else:
        left, right = matrix.reshape(matrix.shape[0], 2, matrix.shape[1] // 2).permute(0, 2, 1).split()
        parts = in_slices(left, WIDTH) + in_slices(right, WIDTH)
    return parts


@gluon.jit
def joined(parts: gl.tuple, AXIS: gl.constexpr) -> gl.tensor:
    """Each matrix under the one before, or along axis 1 beside it, which undoes `in_slices`."""
    if len(parts) == 1:
        matrix = parts[0]
    else:
        pair = gl.join(joined(parts[: len(parts) // 2], AXIS), joined(parts[len(parts) // 2 :], AXIS))
        if AXIS == 0:
            matrix = pair.permute(2, 0, 1).reshape(2 * pair.shape[0], pair.shape[1])
        else:
            matrix = pair.permute(0, 2, 1).reshape(pair.shape[0], 2 * pair.shape[1])
    return matrix
